// A frozen block of a backbone, with its products in 16-bit integers: see fixed_point_product.h.
#pragma once

#include <memory>

#include "core/context.h"
#include "core/matrix.h"
#include "cpu/isa.h"

namespace fastsvdd::cpu {

// Any number of threads may apply one at once.
class TransformerBlock {
 public:
  static constexpr int64_t kMostInputs = 1 << 20;  // Of any one product, so that rounding cannot make it overflow.

  virtual ~TransformerBlock() = default;
  virtual int64_t width() const = 0;
  virtual void apply(Matrix<const float> rows, Matrix<float> results, Context context) const = 0;
};

struct Affine {
  Matrix<const float> weight;  // Outputs × inputs. A layer norm's is one row.
  const float* bias;
};

// A transformer's block, on the tokens x of one image:
//   x += merge(attention(queries, keys and values of attention_norm(x)));  x += contract(GELU(expand(dense_norm(x)))).
struct BlockWeights {
  Affine attention_norm, queries_keys_values, merge, dense_norm, expand, contract;
  int64_t heads;
  float epsilon;  // Of the layer norms.
};

template <Isa isa>
struct FixedPoint {
  static std::unique_ptr<TransformerBlock> block(const BlockWeights& weights);
};

}  // namespace fastsvdd::cpu

#include "cpu/series.h"

#include <bit>
#include <map>
#include <optional>
#include <string>

#include "bindings/arrays.h"
#include "core/series_alarms.h"

namespace fastsvdd::bindings {
namespace {

using series::View;

constexpr int64_t kFurthest = 1 << 20;  // Beyond any real reach or count. Sums of such numbers cannot overflow.

// The fields of the C++ structures, as fastsvdd.methods.series.views lists them.
using TermFields = std::tuple<int64_t, int64_t, int64_t, double>;
using ViewFields = std::tuple<int, std::vector<TermFields>, int64_t, double>;
using ScaleFields = std::tuple<int64_t, int64_t, int64_t, double, double, float, bool, bool, bool>;
using BridgingFields = std::vector<std::pair<int64_t, double>>;

bool is_power_of_two(int64_t value) { return value > 0 && value < kFurthest && std::has_single_bit<uint64_t>(value); }

View view_of(const ViewFields& fields, int64_t columns) {
  const auto& [kind, terms, stride, floor] = fields;
  require(View::kSum <= kind && kind <= View::kTexture && is_power_of_two(stride) && !terms.empty(),
          "a view is malformed");
  View view{static_cast<View::Kind>(kind), {}, stride, floor};
  for (const auto& [column, lag, width, weight] : terms) {
    require(0 <= column && column < columns && 0 <= lag && lag < kFurthest && 0 < width && width < kFurthest,
            "a view's term lies outside the series");
    view.terms.push_back({column, lag, width, weight});
  }
  return view;
}

std::vector<cpu::Bridging> bridging_of(const BridgingFields& fields) {
  std::vector<cpu::Bridging> result;
  for (const auto& [longest, share] : fields) result.push_back({longest, share});
  return result;
}

Array<float> describe_windows(const Array<double>& steps, const BridgingFields& bridging, const ViewFields& fields,
                              const Array<int64_t>& ends) {
  const Matrix<const double> matrix = matrix_of(steps);
  require(std::ssize(bridging) == matrix.columns, "each column needs its bridging");
  const View view = view_of(fields, matrix.columns);
  const std::span<const int64_t> lasts(ends.data(), ends.size());
  require(std::ranges::all_of(lasts, [&](int64_t last) { return 0 <= last && last < matrix.rows; }),
          "a window ends outside the series");
  Array<float> coordinates({int64_t{std::ssize(lasts)}, view.coordinates()});
  float* output = coordinates.mutable_data();
  {
    py::gil_scoped_release release;
    with_isa([&](auto isa) { cpu::Series<isa>::describe(matrix, bridging_of(bridging), view, lasts, output); });
  }
  return coordinates;
}

cpu::SeriesViews make_views(const std::vector<ViewFields>& views,
                            const std::vector<std::optional<Array<float>>>& centers, const BridgingFields& bridging) {
  require(views.size() == centers.size(), "each view needs its centres, or None");
  cpu::SeriesViews model{{}, {}, bridging_of(bridging)};
  for (size_t at = 0; at < views.size(); ++at) {
    const View& view = model.views.emplace_back(view_of(views[at], std::ssize(bridging)));
    auto& packed = model.centers.emplace_back();
    if (view.kind == View::kSum) continue;
    require(centers[at] && matrix_of(*centers[at]).columns == view.coordinates(), "a view's centres do not fit it");
    packed = with_isa([&](auto isa) { return cpu::Nearest<isa>::pack(matrix_of(*centers[at])); });
  }
  return model;
}

Array<float> measure(const cpu::SeriesViews& model, const Array<double>& steps, int64_t before, int64_t count,
                     int threads) {
  const Matrix<const double> matrix = matrix_of(steps);
  require(matrix.columns == std::ssize(model.bridging) && before >= 0 && 0 <= count && count <= matrix.rows,
          "the steps do not fit the model");
  const series::Steps fresh{before, count};
  int64_t total = 0;
  for (const View& view : model.views) total += fresh.due(view.stride);
  Array<float> values(total);
  float* output = values.mutable_data();
  {
    py::gil_scoped_release release;
    with_isa([&](auto isa) { cpu::Series<isa>::measure(model, matrix, fresh, output, {threads}); });
  }
  return values;
}

// Each rule under the name that it has in a model's file.
std::map<std::string, float*> named(series::Rules& rules) {
  return {{"block_steps", &rules.block_steps},
          {"usual_range", &rules.usual_range},
          {"warm_up_blocks", &rules.warm_up_blocks},
          {"warm_up_uncertainty", &rules.warm_up_uncertainty},
          {"clear_ratio", &rules.clear_ratio},
          {"explained", &rules.explained},
          {"short_reach", &rules.short_reach},
          {"usual_ratio", &rules.usual_ratio},
          {"closing_share", &rules.closing_share},
          {"alarmed_steps", &rules.alarmed_steps},
          {"fading", &rules.fading}};
}

py::dict default_rules() {
  series::Rules rules;
  py::dict result;
  for (const auto& [name, value] : named(rules)) result[name.c_str()] = *value;
  return result;
}

series::Alarms make_alarms(const std::vector<ScaleFields>& fields, int64_t channels, float lasting_gain,
                           const py::dict& given) {
  series::Rules rules;
  for (const auto& [name, value] : named(rules)) *value = given[name.c_str()].cast<float>();
  require(1 <= rules.block_steps && rules.block_steps < kFurthest, "a baseline's blocks are out of range");
  require(0 < channels && channels < kFurthest, "the number of channels is out of range");
  std::vector<series::ViewScale> scales;
  for (const auto& [channel, reach, stride, middle, gain, slack, is_two_sided, is_steady, is_shared] : fields) {
    require(0 <= channel && channel < channels && is_power_of_two(reach) && is_power_of_two(stride),
            "a view's scale is malformed");
    scales.push_back({channel, reach, stride, middle, gain, slack, is_two_sided, is_steady, is_shared});
  }
  return {std::move(scales), channels, lasting_gain, rules};
}

// Returns a column for each step: its score, what its baselines have absorbed, and each channel's blame.
// The state is updated in place.
Array<float> score(const series::Alarms& alarms, const Array<float>& values, int64_t before, int64_t count,
                   bool is_new_machine, float threshold, Array<float> state) {
  require(before >= 0 && count > 0 && state.size() == alarms.state_size(), "the state does not fit the model");
  const series::Steps steps{before, count};
  const float* input = vector_of(values, alarms.value_count(steps));
  Array<float> result({2 + alarms.channels(), count});
  float *output = result.mutable_data(), *memory = state.mutable_data();
  {
    py::gil_scoped_release release;
    alarms.score(input, steps, is_new_machine, threshold, memory,
                 {output, output + count, {output + 2 * count, alarms.channels(), count}});
  }
  return result;
}

}  // namespace

void bind_series(py::module_& module) {
  module.def("describe_windows", describe_windows);
  module.def("default_series_rules", default_rules);
  py::class_<cpu::SeriesViews>(module, "SeriesViews").def(py::init(&make_views)).def("measure", measure);
  py::class_<series::Alarms>(module, "SeriesAlarms")
      .def(py::init(&make_alarms))
      .def_property_readonly("state_size", &series::Alarms::state_size)
      .def("score", score, py::arg("values"), py::arg("before"), py::arg("count"), py::arg("is_new_machine"),
           py::arg("threshold"), py::arg("state").noconvert());
}

}  // namespace fastsvdd::bindings

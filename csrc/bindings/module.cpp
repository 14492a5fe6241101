// The module fastsvdd._native. It includes none of torch's headers: see docs/architecture.md.
#include <pybind11/functional.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>  // __builtin_cpu_supports needs a library that the clang for Windows lacks.
#endif

#include "bindings/dispatch.h"
#include "core/threads.h"

namespace fastsvdd::bindings {

void bind_loss(py::module_& module);
void bind_table(py::module_& module);
void bind_dense(py::module_& module);
void bind_convolution(py::module_& module);
void bind_scatter(py::module_& module);
void bind_fixed_point(py::module_& module);
void bind_kernel(py::module_& module);
void bind_nearest(py::module_& module);
void bind_device(py::module_& module);
void bind_series(py::module_& module);

namespace {

// In the order of cpu::Isa.
#ifdef __x86_64__
const std::vector<std::string> kIsaNames = {"baseline", "avx2", "avx512"};
#else
const std::vector<std::string> kIsaNames = {"baseline"};
#endif

cpu::Isa best_isa() {
#ifdef __x86_64__
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned basic = 0, extended = 0, registers = 0, unused;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
  // The system must also save the wide registers: bits 1 and 2 stand for those of AVX, and 5 to 7 for AVX-512's.
  if (basic & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(registers), "=d"(unused) : "c"(0));
  if (!has(basic, bit_FMA) || !has(extended, bit_AVX2) || !has(registers, 0b110)) return cpu::Isa::baseline;
#ifndef FASTSVDD_SIMULATE_AVX512
  const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW;
  if (!has(extended, avx512) || !has(registers, 0b1110'0000)) return cpu::Isa::avx2;
#endif
  return cpu::Isa::avx512;
#else
  return cpu::Isa::baseline;
#endif
}

cpu::Isa choose_isa() {
  const char* wanted = std::getenv("FASTSVDD_ISA");
  if (!wanted || !*wanted) return best_isa();
  const auto found = std::ranges::find(kIsaNames, wanted);
  if (found == kIsaNames.end()) {
    std::string message = "FASTSVDD_ISA is '" + std::string(wanted) + "', but must be one of:";
    for (const std::string& name : kIsaNames) message += " " + name;
    throw std::invalid_argument(message);
  }
  return std::min(best_isa(), static_cast<cpu::Isa>(found - kIsaNames.begin()));
}

// How many threads really start when `wanted` are asked for. OMP_THREAD_LIMIT, for one, makes it fewer.
int team_size(int wanted) {
  int size = 0;
  run_team(wanted, [&](int index, int count) {
    if (index == 0) size = count;
  });
  return size;
}

}  // namespace

cpu::Isa active_isa() {
  static const cpu::Isa isa = choose_isa();
  return isa;
}

PYBIND11_MODULE(_native, module) {
  module.attr("instruction_set") = kIsaNames[static_cast<int>(active_isa())];
  module.attr("instruction_sets") =
      std::vector(kIsaNames.begin(), kIsaNames.begin() + static_cast<int>(best_isa()) + 1);
#ifdef FASTSVDD_CUDA
  module.attr("has_cuda") = true;
  bind_device(module);
#else
  module.attr("has_cuda") = false;
  module.attr("why_no_cuda") = FASTSVDD_WHY_NO_CUDA;
#endif
  module.def("use_openmp", use_openmp);
  module.def("team_size", team_size);
  module.def("own_threads", own_threads);
  module.def("set_own_threads", set_own_threads);
  bind_loss(module);
  bind_table(module);
  bind_dense(module);
  bind_convolution(module);
  bind_scatter(module);
  bind_fixed_point(module);
  bind_kernel(module);
  bind_nearest(module);
  bind_series(module);
}

}  // namespace fastsvdd::bindings

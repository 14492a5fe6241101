// The instruction sets that csrc/cpu is compiled for.
//
// A header here declares a class template over Isa. Its source file is compiled once for each set, and instantiates the
// template for that set alone (`kIsa`). bindings/dispatch.h picks one at run time.
#pragma once

namespace fastsvdd::cpu {

enum class Isa { baseline, avx2, avx512 };  // The baseline is SSE2 on x86-64 and NEON on Arm.

}  // namespace fastsvdd::cpu

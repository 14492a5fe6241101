cmake_minimum_required(VERSION 3.24)

# Few Windows machines have clang, so there pip fetches the one in PyPI's ziglang, unless CXX names a compiler.
if(CMAKE_HOST_WIN32 AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ziglang; print(ziglang.__path__[0], end='')"
    OUTPUT_VARIABLE zig ERROR_QUIET)
  if(zig)
    cmake_path(SET zig NORMALIZE "${zig}/zig.exe")
    set(CMAKE_CXX_COMPILER ${zig} c++ -O3 -g0 -target x86_64-windows-gnu)  # zig's default is a debug build.
  endif()
endif()
project(fastsvdd LANGUAGES CXX)

# The CPU code is written in vector extensions, which MSVC lacks. GCC for Windows misaligns AVX vectors on the stack.
if(WIN32 AND NOT (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL Clang))
  message(FATAL_ERROR "On Windows fastsvdd needs clang for MinGW. MSVC and GCC cannot build it, and CMake chose "
    "${CMAKE_CXX_COMPILER}. Unset CXX, and run a plain `pip install .`, which fetches that clang by itself. See "
    "docs/platforms.md.")
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)  # Not OpenMP: see csrc/core/threads.h.

# AUTO compiles CUDA in if nvcc is found. EMULATE compiles the same sources as C++, for tests.
set(FASTSVDD_CUDA AUTO CACHE STRING "AUTO, ON, OFF or EMULATE")
foreach(setting FASTSVDD_CUDA CMAKE_CUDA_ARCHITECTURES)
  if(DEFINED ENV{${setting}})  # The environment is the easy way through pip.
    set(${setting} "$ENV{${setting}}" CACHE STRING "" FORCE)
  endif()
endforeach()
if(FASTSVDD_CUDA STREQUAL AUTO AND EXISTS ${CMAKE_BINARY_DIR}/build.ninja AND NOT CMAKE_CUDA_COMPILER)
  set(FASTSVDD_CUDA OFF CACHE STRING "" FORCE)  # A build folder that was set up without CUDA stays so.
endif()
set(why_no_cuda "FASTSVDD_CUDA was OFF. Install it again without that setting.")
if(FASTSVDD_CUDA STREQUAL AUTO AND NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  set(FASTSVDD_CUDA OFF)
  set(why_no_cuda "its CUDA code is built only on Linux.")
elseif(FASTSVDD_CUDA STREQUAL AUTO)
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
  set(FASTSVDD_CUDA OFF)
  set(why_no_cuda "nvcc was not found. Put it on the PATH and install fastsvdd again.")
  if(nvcc)
    # An nvcc that is older than 12.0, or that rejects the host's compiler, must not stop the installation.
    if(CMAKE_CUDA_HOST_COMPILER OR DEFINED ENV{CUDAHOSTCXX})
      set(host_compiler -ccbin ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})
      list(SUBLIST host_compiler 0 2 host_compiler)
    endif()
    execute_process(
      COMMAND ${nvcc} ${host_compiler} -std=c++20 -Icsrc -c csrc/cuda/device.cu -o ${CMAKE_BINARY_DIR}/nvcc_probe.o
      WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} RESULT_VARIABLE failed OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
    if(failed)
      set(why_no_cuda "its nvcc could not compile C++20. Install it again with nvcc 12.0 or later on the PATH, \
and a host compiler which that nvcc supports.")
      message(WARNING "Building fastsvdd without CUDA, because ${nvcc} cannot compile it:\n${complaint}")
    else()
      set(FASTSVDD_CUDA ON)
      set(CMAKE_CUDA_COMPILER ${nvcc})
    endif()
  endif()
endif()

# A target takes its architectures when it is made, so this comes before the first.
if(FASTSVDD_CUDA AND NOT FASTSVDD_CUDA STREQUAL EMULATE)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # The last one's PTX also runs on every newer card.
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the module imports without a driver.
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
endif()

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-std=gnu++20;-Wall;-Wextra;-fopenmp-simd>")

# NO_EXTRAS turns off link-time optimisation, which would mix the instruction sets.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${binding_sources} ${core_sources})
# The bindings are compiled as one file, because each would spend most of its time on pybind11's templates.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)
target_link_libraries(_native PRIVATE settings Threads::Threads)
if(MINGW)
  # Python does not search the PATH for the compiler's libraries.
  target_link_options(_native PRIVATE -static-libstdc++ -static-libgcc)
endif()
install(TARGETS _native DESTINATION fastsvdd)

# Every file of csrc/cpu is compiled once for each instruction set. Add them from the oldest to the newest: of an inline
# function that they share, such as std::sort, the linker keeps the first copy, which then runs wherever the others do.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_instruction_set name vector_bytes)
  add_library(${name} OBJECT ${cpu_sources})
  target_compile_definitions(${name} PRIVATE FASTSVDD_ISA=${name} FASTSVDD_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE ${ARGN} -fno-math-errno -fno-trapping-math -ffp-contract=fast)
  target_link_libraries(${name} PUBLIC settings)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT CMAKE_CXX_COMPILER_LAUNCHER)  # ccache would stop caching.
    target_precompile_headers(${name} PRIVATE <memory> <variant> <vector> csrc/cpu/parallel.h)
  endif()
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# On Arm, these passes of GCC load values early and hold them, so that a tile's sums no longer fit in the registers.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(arm_options -fno-schedule-insns -fno-move-loop-invariants -fno-predictive-commoning -Wno-psabi)
endif()
add_instruction_set(baseline 16 ${arm_options})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 32 -mavx2 -mfma)
  option(FASTSVDD_SIMULATE_AVX512 "For tests: build the 64-byte code from AVX2 instructions" OFF)
  if(FASTSVDD_SIMULATE_AVX512)
    add_instruction_set(avx512 64 -mavx2 -mfma -Wno-psabi)
    target_compile_definitions(_native PRIVATE FASTSVDD_SIMULATE_AVX512)
  else()
    if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION MATCHES "^(18|19|20)\\.")
      set(full_width -mevex512)  # Only these versions have the option, and zig's has it off.
    endif()
    add_instruction_set(avx512 64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma ${full_width})
  endif()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
if(FASTSVDD_CUDA STREQUAL EMULATE)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  set_source_files_properties(${cuda_sources} PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_SOURCE_DIR}/tests/emulation)
  target_sources(_native PRIVATE tests/emulation/fibers.cpp)
elseif(FASTSVDD_CUDA)
  target_compile_options(settings INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;-Xcompiler=-Wall,-Wextra>")
  # Where warnings are errors, as in CI, no kernel may spill registers or keep an array in local memory.
  target_compile_options(settings INTERFACE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
endif()
if(FASTSVDD_CUDA)
  add_library(cuda_code OBJECT ${cuda_sources})
  target_link_libraries(cuda_code PRIVATE settings)
  target_link_libraries(_native PRIVATE cuda_code)
  target_compile_definitions(_native PRIVATE FASTSVDD_CUDA)
else()
  target_compile_definitions(_native PRIVATE FASTSVDD_WHY_NO_CUDA="${why_no_cuda}")
endif()

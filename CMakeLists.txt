cmake_minimum_required(VERSION 3.24)
project(fpemu VERSION 0.1.0 LANGUAGES CXX)

option(FPEMU_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FPEMU_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FPEMU_FUZZERS "Build the fuzzers, as the preset fuzz does" OFF)

option(FPEMU_FORMATS_ONLY "Build only fpemu::formats" OFF)
# The kernels size their tiles when compiling, which rules out SVE and RVV. SSSE3 cannot round.
set(FPEMU_SIMD_TARGETS "AVX3_DL;AVX3;AVX2;SSE4;NEON" CACHE STRING
    "The Highway targets to build, beside the portable one; AVX3_DL is AVX-512 with VNNI")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_custom_target(fpemu_generated)  # the generated files that sources include

if(FPEMU_TESTS)
  enable_testing()
  add_subdirectory(testing)
endif()

add_subdirectory(formats)
if(NOT FPEMU_FORMATS_ONLY)
  foreach(folder emu gpu verify cli python)
    add_subdirectory(${folder})
  endforeach()
endif()
if(FPEMU_FUZZERS)
  add_subdirectory(testing/fuzz)
endif()
include(cmake/Install.cmake)

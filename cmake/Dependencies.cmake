# Installed packages come first; a missing one is built from a pinned release.
include(FetchContent)

# Makes `target` available. Further arguments are NAME=VALUE options for a build from source.
macro(fpemu_dependency package target repository tag)
  find_package(${package} QUIET)
  if(NOT TARGET ${target})
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    foreach(option ${ARGN})
      string(REPLACE "=" ";" option ${option})
      set(${option})
    endforeach()
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
fpemu_dependency(hwy hwy::hwy https://github.com/google/highway 1.2.0
                 HWY_ENABLE_TESTS=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_CONTRIB=OFF)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
fpemu_dependency(fmt fmt::fmt https://github.com/fmtlib/fmt 10.2.1 FMT_INSTALL=ON)
fpemu_dependency(nlohmann_json nlohmann_json::nlohmann_json https://github.com/nlohmann/json v3.11.3)
fpemu_dependency(ZLIB ZLIB::ZLIB https://github.com/madler/zlib v1.3.1 ZLIB_BUILD_EXAMPLES=OFF)
if(NOT TARGET ZLIB::ZLIB)
  add_library(ZLIB::ZLIB ALIAS zlibstatic)
endif()
fpemu_dependency(Eigen3 Eigen3::Eigen https://gitlab.com/libeigen/eigen 3.4.0
                 BUILD_TESTING=OFF EIGEN_BUILD_DOC=OFF)
fpemu_dependency(CLI11 CLI11::CLI11 https://github.com/CLIUtils/CLI11 v2.4.2)
if(FPEMU_TESTS)
  fpemu_dependency(doctest doctest::doctest https://github.com/doctest/doctest v2.4.11)
endif()
if(FPEMU_BENCHMARKS)
  fpemu_dependency(benchmark benchmark::benchmark https://github.com/google/benchmark v1.8.5
                   BENCHMARK_ENABLE_TESTING=OFF)
endif()

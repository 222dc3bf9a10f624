# Installed packages come first; a missing one is built from a pinned release, or from the folder
# that FETCHCONTENT_SOURCE_DIR_<PACKAGE> names.
include(FetchContent)

# Makes `target` available. Further arguments are NAME=VALUE options for a build from source.
macro(fpemu_dependency package target repository tag)
  find_package(${package} QUIET)
  if(NOT TARGET ${target})
    message(STATUS "${package} is not installed, so it is built from source")
    # These let a plain variable override an option or a cache entry.
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(CMAKE_POLICY_DEFAULT_CMP0126 NEW)
    foreach(option ${ARGN})
      string(REPLACE "=" ";" option ${option})
      set(${option})
    endforeach()
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON)
    # Not every dependency survives a unity build: zlib does not.
    set(fpemu_unity_build ${CMAKE_UNITY_BUILD})
    set(CMAKE_UNITY_BUILD OFF)
    FetchContent_MakeAvailable(${package})
    set(CMAKE_UNITY_BUILD ${fpemu_unity_build})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
fpemu_dependency(hwy hwy::hwy https://github.com/google/highway 1.2.0
                 HWY_ENABLE_TESTS=OFF HWY_ENABLE_EXAMPLES=OFF HWY_ENABLE_CONTRIB=OFF)
if(NOT TARGET hwy::hwy)
  # Not an alias, since old releases do not export their target.
  add_library(hwy::hwy INTERFACE IMPORTED)
  target_link_libraries(hwy::hwy INTERFACE hwy)
endif()
fpemu_dependency(fmt fmt::fmt https://github.com/fmtlib/fmt 10.2.1 FMT_INSTALL=ON)
fpemu_dependency(nlohmann_json nlohmann_json::nlohmann_json https://github.com/nlohmann/json v3.11.3)
fpemu_dependency(ZLIB ZLIB::ZLIB https://github.com/madler/zlib v1.3.1 ZLIB_BUILD_EXAMPLES=OFF)
if(NOT TARGET ZLIB::ZLIB)
  # Its own build exports no target, and before 1.3 names no folder of headers.
  add_library(ZLIB::ZLIB INTERFACE IMPORTED)
  target_link_libraries(ZLIB::ZLIB INTERFACE zlibstatic)
  target_include_directories(ZLIB::ZLIB INTERFACE ${zlib_SOURCE_DIR} ${zlib_BINARY_DIR})
endif()
if(NOT FPEMU_FORMATS_ONLY)
  fpemu_dependency(Eigen3 Eigen3::Eigen https://gitlab.com/libeigen/eigen 3.4.0
                   BUILD_TESTING=OFF EIGEN_BUILD_DOC=OFF)
  fpemu_dependency(CLI11 CLI11::CLI11 https://github.com/CLIUtils/CLI11 v2.4.2)
endif()
if(FPEMU_TESTS)
  fpemu_dependency(doctest doctest::doctest https://github.com/doctest/doctest v2.4.11
                   DOCTEST_NO_INSTALL=ON)
endif()
if(FPEMU_BENCHMARKS)
  fpemu_dependency(benchmark benchmark::benchmark https://github.com/google/benchmark v1.8.5
                   BENCHMARK_ENABLE_TESTING=OFF BENCHMARK_ENABLE_INSTALL=OFF)
endif()

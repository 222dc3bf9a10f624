cmake_minimum_required(VERSION 3.24)
project(fpemu VERSION 0.1.0 LANGUAGES CXX)

option(FPEMU_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FPEMU_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

if(FPEMU_TESTS)
  enable_testing()
  add_subdirectory(testing)
endif()

foreach(folder formats emu gpu verify cli python)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

# Each folder is one library with include/ and src/, and may have tests/ and bench/.

# A fused multiply-add that the source did not ask for would change results.
function(fpemu_options target)
  target_compile_options(${target} PRIVATE
                         $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers
                         -ffp-contract=off>)
endfunction()

# In a unity build, a file that Highway includes once for each SIMD target must stay on its own.
function(fpemu_keep_simd_apart)
  foreach(source ${ARGN})
    file(STRINGS ${source} includes REGEX "hwy/foreach_target.h")
    if(includes)
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

# The library fpemu::<name>, from src/ of the current folder and any further sources.
function(fpemu_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
  fpemu_keep_simd_apart(${sources})
  add_library(fpemu_${name} STATIC ${sources} ${ARGN})
  add_library(fpemu::${name} ALIAS fpemu_${name})
  target_compile_features(fpemu_${name} PUBLIC cxx_std_20)
  target_include_directories(fpemu_${name} PRIVATE src
                             PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  fpemu_options(fpemu_${name})

  set_target_properties(fpemu_${name} PROPERTIES EXPORT_NAME ${name})
  set(export fpemu_cpu)
  if(name STREQUAL "gpu")
    set(export fpemu_gpu)
  endif()
  install(TARGETS fpemu_${name} EXPORT ${export} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(DIRECTORY include/ TYPE INCLUDE)
endfunction()

# Installs FILES or TARGETS to lib/fpemu, and in a wheel to the same place as seen from the program.
function(fpemu_install_beside_program kind item)
  install(${kind} ${item} DESTINATION lib/fpemu)
  if(FPEMU_PYTHON)
    install(${kind} ${item} DESTINATION fpemu/lib/fpemu COMPONENT python)
  endif()
  if(kind STREQUAL "TARGETS" AND FPEMU_PYTHON)
    set_target_properties(${item} PROPERTIES INSTALL_RPATH $ORIGIN/..)
  elseif(kind STREQUAL "TARGETS")
    set_target_properties(${item} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endfunction()

# Every user of Highway is built for the same targets.
function(fpemu_use_highway target)
  list(TRANSFORM FPEMU_SIMD_TARGETS PREPEND HWY_ OUTPUT_VARIABLE wanted)
  list(APPEND wanted HWY_EMU128 HWY_SCALAR)
  list(JOIN wanted | wanted)
  target_link_libraries(${target} PRIVATE hwy::hwy)
  target_compile_definitions(${target} PRIVATE HWY_WANT_AVX3_DL "HWY_DISABLED_TARGETS=(~(${wanted}))")
endfunction()

# The program <name>_test, from tests/ of the current folder. Each test case is one CTest test.
function(fpemu_tests name)
  if(NOT FPEMU_TESTS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS tests/*.cc)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE fpemu_testing ${ARGN})
  target_include_directories(${name}_test PRIVATE src)
  fpemu_options(${name}_test)
  # Test bodies gain nothing from full optimisation, and take much longer to compile with it.
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  set(list_file ${CMAKE_CURRENT_BINARY_DIR}/${name}_test_list.cmake)
  file(GENERATE OUTPUT ${list_file} CONTENT
       "include(\"${PROJECT_SOURCE_DIR}/cmake/ListTests.cmake\")
fpemu_list_tests(${name} \"$<TARGET_FILE:${name}_test>\")\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${list_file})
endfunction()

# The program <name>_bench, from bench/ of the current folder.
function(fpemu_benchmarks name)
  if(NOT FPEMU_BENCHMARKS)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS bench/*.cc)
  add_executable(${name}_bench ${sources})
  target_link_libraries(${name}_bench PRIVATE benchmark::benchmark ${ARGN})
  target_include_directories(${name}_bench PRIVATE ${PROJECT_SOURCE_DIR}/testing)
  fpemu_options(${name}_bench)
endfunction()

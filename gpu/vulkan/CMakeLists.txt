# The loader is opened at run time, so the build needs only the headers and glslc.
find_path(FPEMU_VULKAN_HEADERS vulkan/vulkan_raii.hpp HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
find_program(FPEMU_GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
set(found OFF)
if(FPEMU_VULKAN_HEADERS AND FPEMU_GLSLC)
  set(found ON)
endif()
option(FPEMU_VULKAN "Build the Vulkan back end" ${found})
if(NOT FPEMU_VULKAN)
  return()
endif()
if(NOT found)
  message(FATAL_ERROR "FPEMU_VULKAN needs the Vulkan headers and glslc (Debian: libvulkan-dev, glslc)")
endif()

# Each shader becomes a list of words that src/shaders.cc includes.
file(GLOB shaders CONFIGURE_DEPENDS shaders/*.comp)
set(compiled "")
foreach(shader ${shaders})
  cmake_path(GET shader STEM name)
  add_custom_command(OUTPUT ${name}.inc DEPENDS ${shader} DEPFILE ${name}.d
                     COMMAND ${FPEMU_GLSLC} --target-env=vulkan1.3 -O -Werror -mfmt=num -MD -MF ${name}.d
                             -o ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc ${shader})
  list(APPEND compiled ${name}.inc)
endforeach()
add_custom_target(fpemu_shaders DEPENDS ${compiled})
add_dependencies(fpemu_generated fpemu_shaders)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
add_library(fpemu_vulkan OBJECT ${sources})
add_dependencies(fpemu_vulkan fpemu_shaders)
target_include_directories(fpemu_vulkan PRIVATE ../include ../src ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(fpemu_vulkan SYSTEM PRIVATE ${FPEMU_VULKAN_HEADERS})
target_link_libraries(fpemu_vulkan PRIVATE fpemu::emu)
fpemu_options(fpemu_vulkan)

target_sources(fpemu_gpu PRIVATE $<TARGET_OBJECTS:fpemu_vulkan>)
target_link_libraries(fpemu_gpu PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(fpemu_gpu PUBLIC FPEMU_HAS_VULKAN)

fpemu_tests(vulkan fpemu::gpu fpemu_test_cases)

# What `fpemu simulate` loads into a program. It lies in lib/fpemu, in the build folder too, where
# no program finds it by chance. None of it needs CUDA to build.
add_custom_target(fpemu_stand_in)
string(COMPARE EQUAL ${CMAKE_SYSTEM_NAME} Linux on_linux)
option(FPEMU_STAND_IN "Build the stand-in for CUDA's libraries (default: on Linux)" ${on_linux})
if(NOT FPEMU_STAND_IN)
  return()
endif()

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/fpemu)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
configure_file(sitecustomize.py ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/sitecustomize.py COPYONLY)
fpemu_install_beside_program(FILES sitecustomize.py)

function(fpemu_stand_in_library target file)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${file})
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
  fpemu_options(${target})
  add_dependencies(fpemu_stand_in ${target})
  fpemu_install_beside_program(TARGETS ${target})
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
fpemu_stand_in_library(fpemu_card libfpemu_card.so ${sources})
target_include_directories(fpemu_card PRIVATE src front)
target_link_libraries(fpemu_card PRIVATE fpemu::sim nlohmann_json::nlohmann_json)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS front/names.txt)
file(STRINGS front/names.txt lines REGEX "^[^#]")
string(REGEX REPLACE "([A-Za-z0-9_]+)[ ;]*" "FPEMU_CALL(\\1)\n" calls "${lines}")
file(GENERATE OUTPUT calls.inc CONTENT "${calls}")

foreach(part loader cuda compilers)
  add_library(fpemu_front_${part} OBJECT front/${part}.cc)
  target_include_directories(fpemu_front_${part} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  # In any kind of build: compilers.cc relies on a tail call.
  target_compile_options(fpemu_front_${part} PRIVATE -Os -fno-exceptions)
  fpemu_options(fpemu_front_${part})
endforeach()
fpemu_stand_in_library(fpemu_compilers libfpemu_compilers.so $<TARGET_OBJECTS:fpemu_front_loader>
                       $<TARGET_OBJECTS:fpemu_front_compilers>)
foreach(file libcuda.so.1 libcudart.so.12 libcudart.so.13)
  string(MAKE_C_IDENTIFIER fpemu_${file} target)
  fpemu_stand_in_library(${target} ${file} $<TARGET_OBJECTS:fpemu_front_loader>
                         $<TARGET_OBJECTS:fpemu_front_cuda>)
  if(file MATCHES cudart)  # its symbols have its name as their version
    target_link_options(${target} PRIVATE LINKER:--default-symver)
  endif()
endforeach()

# One libFuzzer program for each *_fuzz.cc, and fuzz_seeds, which writes what they start from.

# The emulator without its SIMD products, which parse nothing and take long to build.
file(GLOB case_sources CONFIGURE_DEPENDS ../../emu/src/*.cc ../../emu/src/case/*.cc)
add_library(fpemu_harness STATIC harness.cc ${case_sources} ../../emu/src/cpu/epilogue_kernel.cc)
target_include_directories(fpemu_harness PUBLIC ../../emu/include ../../formats/src ../../formats/tests)
target_include_directories(fpemu_harness PRIVATE ../../emu/src)
target_link_libraries(fpemu_harness PUBLIC fpemu::formats OpenMP::OpenMP_CXX ZLIB::ZLIB)
fpemu_options(fpemu_harness)
fpemu_use_highway(fpemu_harness)

add_executable(fuzz_seeds seeds.cc)
target_link_libraries(fuzz_seeds PRIVATE fpemu_harness)
add_custom_target(fuzzers DEPENDS fuzz_seeds)

file(GLOB harnesses CONFIGURE_DEPENDS *_fuzz.cc)
foreach(source ${harnesses})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fpemu_harness -fsanitize=fuzzer)
  fpemu_options(${name})
  add_dependencies(fuzzers ${name})
endforeach()

# Of the simulator, only what reads text: the rest needs all of the emulator.
file(GLOB ptx_sources CONFIGURE_DEPENDS ../../emu/sim/src/ptx/*.cc)
target_sources(ptx_fuzz PRIVATE ${ptx_sources})
target_include_directories(ptx_fuzz PRIVATE ../../emu/sim/src ../../emu/sim/include)

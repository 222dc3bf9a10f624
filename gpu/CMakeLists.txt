fpemu_library(gpu)
target_link_libraries(fpemu_gpu PUBLIC fpemu::emu)

fpemu_tests(gpu fpemu::gpu)

# Each back end adds its sources to fpemu_gpu and a row to the table in src/device.cc.
foreach(folder cuda vulkan interop)
  add_subdirectory(${folder})
endforeach()

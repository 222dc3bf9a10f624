fpemu_library(ops)
target_link_libraries(fpemu_ops PUBLIC fpemu::emu)

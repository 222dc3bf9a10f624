# What find_package(fpemu) reads. Each library installs itself, in fpemu_library.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fpemu)
install(EXPORT fpemu_cpu NAMESPACE fpemu:: DESTINATION ${package_dir})
if(TARGET fpemu_gpu)
  install(EXPORT fpemu_gpu NAMESPACE fpemu:: DESTINATION ${package_dir})
endif()
configure_file(cmake/fpemuConfig.cmake.in fpemuConfig.cmake @ONLY)
write_basic_package_version_file(fpemuConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fpemuConfig.cmake ${PROJECT_BINARY_DIR}/fpemuConfigVersion.cmake
        DESTINATION ${package_dir})

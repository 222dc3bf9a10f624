option(FPEMU_PYTHON "Build the Python module (pip turns this on)" OFF)
if(NOT FPEMU_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE fpemu::gpu fpemu::sim fpemu::verify)
target_compile_definitions(_core PRIVATE FPEMU_VERSION="${PROJECT_VERSION}")
# The static libraries, CUDA's runtime among them, must not meet their like in another module.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
fpemu_options(_core)

# The package carries the program, and the shared libraries that a system may lack.
if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()
set_target_properties(_core PROPERTIES INSTALL_RPATH ${origin}/lib)
set_target_properties(fpemu PROPERTIES INSTALL_RPATH ${origin}/../lib INSTALL_RPATH_USE_LINK_PATH OFF)
install(TARGETS _core fpemu RUNTIME_DEPENDENCY_SET needed
        LIBRARY DESTINATION fpemu COMPONENT python
        RUNTIME DESTINATION fpemu/bin COMPONENT python)
install(RUNTIME_DEPENDENCY_SET needed PRE_INCLUDE_REGEXES "lib(hwy|fmt|gomp|omp)\\."
        PRE_EXCLUDE_REGEXES "." LIBRARY DESTINATION fpemu/lib COMPONENT python)
include(${PROJECT_SOURCE_DIR}/cmake/Licenses.cmake)

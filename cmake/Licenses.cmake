# The wheel holds other people's libraries, linked in or copied beside the module, so it has to hold
# their licence texts too. Each text comes from the copy of the library that was really used.

# `packages` are the names that distributions give the library. Further arguments are folders that
# may hold its source or installation.
function(fpemu_install_license name packages)
  list(FILTER ARGN EXCLUDE REGEX "^$")
  set(folders ${ARGN})
  foreach(package ${packages})
    list(APPEND folders /usr/share/doc/${package} /usr/share/licenses/${package})
  endforeach()
  foreach(folder ${folders})
    file(GLOB texts LIST_DIRECTORIES OFF ${folder}/LICENSE* ${folder}/License* ${folder}/COPYING* ${folder}/EULA*
         ${folder}/copyright)
    if(texts)
      install(FILES ${texts} DESTINATION fpemu/licenses/${name} COMPONENT python)
      return()
    endif()
  endforeach()
  message(WARNING "No licence text of ${name} was found. Add it before you hand the wheel on.")
endfunction()

foreach(package hwy fmt nlohmann_json ZLIB Eigen3 CLI11)
  FetchContent_GetProperties(${package} SOURCE_DIR ${package}_source)
endforeach()
fpemu_install_license(highway "libhwy-dev;highway" ${hwy_source})
fpemu_install_license(fmt "libfmt-dev;fmt" ${fmt_source})
fpemu_install_license(nlohmann-json "nlohmann-json3-dev;nlohmann-json;json-devel" ${nlohmann_json_source})
fpemu_install_license(zlib "zlib1g;zlib" ${ZLIB_source})
fpemu_install_license(eigen "libeigen3-dev;eigen;eigen3-devel" ${Eigen3_source})
fpemu_install_license(cli11 "libcli11-dev;cli11;cli11-devel" ${CLI11_source})
file(GLOB nanobind_texts ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses)
fpemu_install_license(nanobind "" ${nanobind_texts})
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  fpemu_install_license(openmp "libgomp1;libgomp;gcc-libs")
else()
  fpemu_install_license(openmp "libomp-dev;libomp;openmp")
endif()
if(FPEMU_VULKAN)
  fpemu_install_license(vulkan-headers "libvulkan-dev;vulkan-headers")
endif()
if(FPEMU_CUDA)
  find_package(CUDAToolkit REQUIRED)
  # Where the toolkit was put together from NVIDIA's wheels.
  file(GLOB cuda_texts ${CUDAToolkit_BIN_DIR}/../dist-info/*cuda_runtime*/licenses)
  fpemu_install_license(cuda-runtime "cuda-cudart-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}"
                        ${CUDAToolkit_BIN_DIR}/.. ${cuda_texts})
endif()
# Debian's copyright files refer to these texts, and do not repeat them.
file(GLOB common /usr/share/common-licenses/Apache-2.0 /usr/share/common-licenses/GPL-3
     /usr/share/common-licenses/MPL-2.0)
install(FILES ${common} DESTINATION fpemu/licenses/common COMPONENT python)

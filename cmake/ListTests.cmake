# Read by CTest: adds each case of a doctest program as a test, so that a skip shows as one.
cmake_policy(VERSION 3.24)

function(fpemu_list_tests prefix program)
  execute_process(COMMAND ${program} --list-test-cases --no-intro --no-version --no-colors
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed)
  if(failed)
    add_test("${prefix}: the program starts" ${program})
    return()
  endif()
  # These characters would split a CMake list or doctest's filter; `?` matches each of them.
  string(REGEX REPLACE "[],;[]" "?" listing "${listing}")
  string(REPLACE "\n" ";" listing "${listing}")
  list(FILTER listing EXCLUDE REGEX "^(\\?doctest\\?|=====|$)")
  foreach(name IN LISTS listing)
    string(REPLACE "?" "," title "${prefix}: ${name}")
    add_test("${title}" ${program} "--test-case=${name}")
    set_tests_properties("${title}" PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

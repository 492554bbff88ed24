find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "HUMMING_TESTS needs GoogleTest: install libgtest-dev, or set GTest_DIR")
endif()

function(humming_test name)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test PRIVATE GTest::gtest_main ${ARGN})
  target_compile_options(${name}_test PRIVATE -O1)  # they take longer to compile than to run
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# The emulator's headers come first, so that they stand in for those with PTX.
add_library(humming_emulator STATIC "${PROJECT_SOURCE_DIR}/tests/emulator/machine.cpp")
target_include_directories(humming_emulator PUBLIC "${PROJECT_SOURCE_DIR}/tests/emulator")
target_compile_definitions(humming_emulator PUBLIC EMULATED_ARCH=90)
target_compile_options(humming_emulator PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas -Wno-maybe-uninitialized
                                        PRIVATE -O1 -fcf-protection=none)
target_link_options(humming_emulator INTERFACE -fsanitize=address)  # it asks the sanitizer which memory exists
target_link_libraries(humming_emulator PUBLIC humming_format)

humming_test(codec humming_emulator)
target_sources(codec_test PRIVATE read_tile.cpp)
humming_test(scheduler humming_emulator humming_planner)
set_tests_properties(codec scheduler PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)  # that check needs to trace processes
humming_test(layout humming_format)
humming_test(planner humming_planner)
if(HUMMING_BENCHMARKS)
  humming_test(bench humming_bench_cases)
  add_test(NAME bench_program COMMAND humming_bench repack --device=cpu --shape=64x128 --benchmark_format=json)
endif()

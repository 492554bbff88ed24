find_package(benchmark 1.7 QUIET)
if(NOT benchmark_FOUND)
  message(FATAL_ERROR "HUMMING_BENCHMARKS needs Google Benchmark 1.7 or later: install libbenchmark-dev, or set benchmark_DIR")
endif()
find_package(Threads REQUIRED)

add_library(humming_bench_cases STATIC cases.cpp check.cpp data.cpp device.cpp format_names.cpp options.cpp)
target_link_libraries(humming_bench_cases PUBLIC humming_cpu humming_planner Threads::Threads)

add_executable(humming_bench main.cpp)
target_link_libraries(humming_bench PRIVATE humming_bench_cases benchmark::benchmark)
# A shared Google Benchmark may also lie beside the program, for a machine that has none.
set_target_properties(humming_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" BUILD_RPATH "$ORIGIN")
if(HUMMING_CUDA_ARCHS)
  target_sources(humming_bench PRIVATE gpu.cpp)
  target_compile_definitions(humming_bench PRIVATE HUMMING_WITH_CUDA)
  target_link_libraries(humming_bench PRIVATE humming_gemm humming_packing)
endif()

# setup.py drives this file. It also builds alone: the operators need HUMMING_TORCH_DIR, _planner pybind11_DIR.
cmake_minimum_required(VERSION 3.25)
project(humming LANGUAGES CXX)

set(HUMMING_CUDA_ARCHS "" CACHE STRING "GPU architectures, of 75;80;87;90a;100f;110f;120f. Empty: the CPU only")
set(HUMMING_OUTPUT_DIR "${CMAKE_BINARY_DIR}" CACHE PATH "Where libhumming.so and the _planner module land")
set(HUMMING_TORCH_DIR "" CACHE PATH "The folder of the torch package, 2.10 or later, CPU or CUDA")
option(HUMMING_BENCHMARKS "Build humming_bench, with Google Benchmark" OFF)
option(HUMMING_TESTS "Build the C++ unit tests, with GoogleTest" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${HUMMING_OUTPUT_DIR}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

find_program(HUMMING_CCACHE ccache)
if(HUMMING_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${HUMMING_CCACHE}")
endif()
if(HUMMING_CUDA_ARCHS)
  include(cmake/cuda.cmake)
endif()

# ---- Without torch ----

add_library(humming_format STATIC csrc/quant/format.cpp)
target_include_directories(humming_format PUBLIC csrc)

add_library(humming_planner STATIC csrc/planner/bands.cpp csrc/planner/cost.cpp csrc/planner/gemv.cpp
                                   csrc/planner/pipelines.cpp csrc/planner/plan.cpp)
target_link_libraries(humming_planner PUBLIC humming_format)

add_subdirectory(csrc/cpu)
if(HUMMING_CUDA_ARCHS)
  add_subdirectory(csrc/launch)
endif()

if(HUMMING_BENCHMARKS)
  add_subdirectory(csrc/bench)
endif()
if(HUMMING_TESTS)
  enable_testing()
  add_subdirectory(csrc/tests)
endif()

# ---- Bindings ----

if(pybind11_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_planner NO_EXTRAS csrc/bindings/planner.cpp)
  target_link_libraries(_planner PRIVATE humming_planner humming_format)
  list(JOIN HUMMING_CUDA_ARCHS " " archs)
  target_compile_definitions(_planner PRIVATE HUMMING_ARCHS="${archs}")
endif()

if(HUMMING_TORCH_DIR)
  file(GLOB bindings CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/bindings/*.cpp)
  list(REMOVE_ITEM bindings csrc/bindings/planner.cpp)
  add_library(humming MODULE ${bindings})
  target_compile_definitions(humming PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(humming SYSTEM PRIVATE "${HUMMING_TORCH_DIR}/include")
  # We use no symbol of libtorch itself, but through it the loader finds libtorch_cuda where there is one.
  # torch has loaded all of them before us, so the library needs no search path.
  target_link_directories(humming PRIVATE "${HUMMING_TORCH_DIR}/lib")
  target_link_libraries(humming PRIVATE humming_cpu humming_planner)
  target_link_libraries(humming PRIVATE -Wl,--push-state,--no-as-needed -ltorch -ltorch_cpu -Wl,--pop-state)
  set_target_properties(humming PROPERTIES SKIP_BUILD_RPATH ON)
  # Our copy of the CUDA runtime stays apart from torch's, and a missing symbol fails the build, not the import.
  target_link_options(humming PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  if(HUMMING_CUDA_ARCHS)
    target_compile_definitions(humming PRIVATE HUMMING_WITH_CUDA)
    target_link_libraries(humming PRIVATE humming_gemm humming_packing)
  endif()
endif()

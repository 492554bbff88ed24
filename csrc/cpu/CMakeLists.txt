add_library(humming_cpu STATIC gemm.cpp inputs.cpp moe.cpp packing.cpp router.cpp)
target_link_libraries(humming_cpu PUBLIC humming_format)

# kernel.cpp is compiled once for each instruction set; gemm.cpp picks one at run time.
function(humming_cpu_kernel name)
  add_library(humming_cpu_${name} OBJECT kernel.cpp)
  target_link_libraries(humming_cpu_${name} PRIVATE humming_format)
  target_compile_definitions(humming_cpu_${name} PRIVATE HUMMING_CPU_KERNEL=${name}_kernel)
  target_compile_options(humming_cpu_${name} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  target_sources(humming_cpu PRIVATE $<TARGET_OBJECTS:humming_cpu_${name}>)
endfunction()

humming_cpu_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  humming_cpu_kernel(avx2 -mavx2 -mfma)
  humming_cpu_kernel(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

set(HUMMING_CODECS "" CACHE STRING "For quick development builds: the indices in kCodecs to compile, or none (default: all)")

# Ada's FP8 instructions need code of their own. Everything else that is built for 8.0 serves Ada too.
set(a8_archs ${HUMMING_CUDA_ARCHS})
if("80" IN_LIST a8_archs)
  list(APPEND a8_archs 89)
endif()

add_library(humming_packing STATIC packing.cu)
target_link_libraries(humming_packing PUBLIC humming_format)
humming_cuda_target(humming_packing ${HUMMING_CUDA_ARCHS})

add_library(humming_inputs OBJECT inputs.cu)
target_link_libraries(humming_inputs PUBLIC humming_format)
humming_cuda_target(humming_inputs ${a8_archs})

add_library(humming_gemm STATIC dispatch.cu gemm.cu moe.cu router.cu $<TARGET_OBJECTS:humming_inputs>)
target_link_libraries(humming_gemm PUBLIC humming_planner)
humming_cuda_target(humming_gemm ${HUMMING_CUDA_ARCHS})

# instances/table.h assigns the kernels to these shards.
function(humming_shards first last kind chosen)
  string(REPLACE "none" "-1" codecs "${chosen}")
  string(REPLACE ";" "\\," codecs "${codecs}")
  foreach(shard RANGE ${first} ${last})
    add_library(humming_shard_${shard} OBJECT ../instances/shard.cu)
    target_compile_definitions(humming_shard_${shard} PRIVATE HUMMING_SHARD=${shard} HUMMING_SHARD_KIND=${kind})
    if(NOT codecs STREQUAL "")
      target_compile_options(humming_shard_${shard} PRIVATE "-DHUMMING_CODECS=${codecs}")
    endif()
    target_link_libraries(humming_shard_${shard} PUBLIC humming_format)
    humming_cuda_target(humming_shard_${shard} ${ARGN})
    target_sources(humming_gemm PRIVATE $<TARGET_OBJECTS:humming_shard_${shard}>)
  endforeach()
endfunction()
humming_shards(0 9 0 "${HUMMING_CODECS}" ${HUMMING_CUDA_ARCHS})
humming_shards(10 14 1 "${HUMMING_CODECS}" ${a8_archs})

# The block-scaled kernels get SM120's machine code and no PTX, since no other GPU has their instructions.
if(HUMMING_CUDA_ARCHS MATCHES "120[af]")
  set(sm120 ${CMAKE_MATCH_0})
  humming_shards(15 15 2 "${HUMMING_CODECS}")
  target_compile_options(humming_shard_15 PRIVATE "-gencode=arch=compute_${sm120},code=sm_${sm120}")
else()
  list(GET HUMMING_CUDA_ARCHS 0 any_arch)
  humming_shards(15 15 2 none ${any_arch})
endif()

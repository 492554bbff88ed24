// From a row of the table to its kernel.
#pragma once

#include "gemm/sm120/gemm_block_scaled.cuh"
#include "gemm/sm75/gemm_mma.cuh"
#include "gemm/sm75/gemv_int8.cuh"
#include "gemm/sm90/gemm_rs.cuh"
#include "gemm/sm90/gemm_ss.cuh"
#include "instances/table.h"
#include "moe/sm75/grouped_gemm_mma.cuh"
#include "moe/sm75/grouped_gemv_int8.cuh"
#include "moe/sm90/grouped_gemm_rs.cuh"

namespace humming {

template <int kCodec, int kTile, FloatType kDtype>
struct Instance {
  static constexpr KernelConfig kConfig = kernel_config(kCodec, kTile);
  static constexpr FloatType kType = kDtype;
};

template <int kCodec, int kTile, FloatType kType>
const void* kernel_address() {
  // Under 8-bit activations the 16-bit type matters only to the epilogue, which chooses it at run time.
  using Row = Instance<kCodec, kTile, kCodecs[kCodec].spec.is_a8() ? FloatType::kFloat16 : kType>;
  constexpr Family kFamily = kTiles[kTile].family;
  constexpr bool kGrouped = kTiles[kTile].grouped;
  if constexpr (!is_built(kCodec, kTile) || !kCodecs[kCodec].spec.has_type(kType)) {
    return nullptr;
  } else if constexpr (kTiles[kTile].uses_mma_kernel()) {
    using Plain = std::conditional_t<kGrouped, GroupedMmaTraits<Row>, MmaTraits<Row>>;
    using Traits = std::conditional_t<(Plain::kScaleWords > 0), BlockScaledTraits<Plain>, Plain>;
    return reinterpret_cast<const void*>(sm75_gemm_mma<Traits>);
  } else if constexpr (kFamily == Family::kGemv) {
    using Token = std::conditional_t<kGrouped, RouteToken, OnlyToken>;
    return reinterpret_cast<const void*>(sm75_gemv_int8<GemvTraits<Row, Token>>);
  } else if constexpr (kFamily == Family::kSs) {
    return reinterpret_cast<const void*>(sm90_gemm_ss<SsTraits<Row>>);
  } else if constexpr (kGrouped) {
    return reinterpret_cast<const void*>(sm90_grouped_gemm_rs<GroupedRsTraits<Row>>);
  } else {
    return reinterpret_cast<const void*>(sm90_gemm_rs<RsTraits<Row>>);
  }
}

}  // namespace humming

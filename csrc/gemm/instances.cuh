// Instantiates the kernels of instances.h. CMake writes one translation unit per codec that includes this.
#pragma once

#include <utility>

#include "gemm/mma_kernel.cuh"
#include "gemm/wgmma_kernel.cuh"

namespace humming {

template <int kCodec, int kTile, FloatType kType>
const void* kernel_address() {
  constexpr CodecSpec kSpec = kCodecs[kCodec].spec;
  constexpr TileEntry kEntry = kTiles[kTile];
  using Reader = PackedReader<kType, kSpec.kind, kSpec.bits, kSpec.span>;
  if constexpr (!is_built(kCodec, kTile)) {
    return nullptr;
  } else if constexpr (kEntry.family == Family::kWgmma) {
    return reinterpret_cast<const void*>(
        wgmma_kernel<Reader, kEntry.tokens, kEntry.registers, batch_of(kCodec, kTile)>);
  } else {
    return reinterpret_cast<const void*>(mma_kernel<Reader, kEntry.tokens, kEntry.registers>);
  }
}

template <int kCodec, FloatType kType, int... kTile>
const void* kernel_address(int tile, std::integer_sequence<int, kTile...>) {
  const void* const kernels[] = {kernel_address<kCodec, kTile, kType>()...};
  return kernels[tile];
}

template <int kCodec>
const void* codec_kernel(int tile, FloatType dtype) {
  constexpr auto kAll = std::make_integer_sequence<int, kTileCount>();
  if (dtype == FloatType::kFloat16) return kernel_address<kCodec, FloatType::kFloat16>(tile, kAll);
  return kernel_address<kCodec, FloatType::kBfloat16>(tile, kAll);
}

}  // namespace humming

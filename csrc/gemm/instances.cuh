// Instantiates the kernels of instances.h. CMake writes the translation units that include this.
#pragma once

#include <utility>

#include "gemm/marlin_source.cuh"
#include "gemm/mma_kernel.cuh"
#include "gemm/packed_source.cuh"
#include "gemm/wgmma_kernel.cuh"
#include "moe/epilogue.cuh"
#include "quant/byte_reader.cuh"
#include "quant/reader.cuh"

namespace humming {

// A kernel's parts and constants. instances.h explains them.
template <int kCodec, int kTile, FloatType kType>
struct KernelOf {
  static constexpr Variant kVariant{kCodec, kTile};
  static constexpr int kTokens = kVariant.tile.tokens, kWidthStep = kVariant.tile.width_step;
  static constexpr int kRegisters = kVariant.tile.registers, kTaken = kVariant.tile.taken, kKept = kVariant.tile.kept;
  static constexpr int kStepBytes = kVariant.codec.step_bytes(), kStageLines = kVariant.stage_lines();
  static constexpr int kBatch = kVariant.batch(), kPartTokens = kVariant.part_tokens();
  static constexpr int kRowGroups = kVariant.tile.row_groups;
  static constexpr bool kExperts = kVariant.tile.for_experts(), kWide = kVariant.wide();
  static constexpr bool kPersistent = kVariant.persistent(), kMulticasts = kVariant.multicasts();
  static constexpr bool kSharesBarriers = kVariant.shares_barriers(), kCanQuantize = kVariant.can_quantize();

  static constexpr CodecSpec kSpec = kVariant.codec;
  using OwnReader = std::conditional_t<kSpec.gives_bytes(), ByteReader<kSpec.kind, kSpec.bits, kSpec.span>,
                                       PackedReader<kType, kSpec.kind, kSpec.bits, kSpec.span>>;
  using Source =
      std::conditional_t<kSpec.layout == Layout::kPacked,
                         std::conditional_t<kVariant.upright(), UprightSource<OwnReader>, PackedSource<OwnReader>>,
                         MarlinSource<kType, kSpec.kind, kSpec.bits, kSpec.span, kVariant.spread(),
                                      kSpec.layout == Layout::kMarlinUneven>>;
  using Reader = typename Source::Reader;
  using Scheduler = std::conditional_t<kExperts, ExpertScheduler<kTokens, kPersistent>, DenseScheduler<kPersistent>>;
  using Writer =
      std::conditional_t<kExperts, ExpertWriter<Source, Scheduler, kTokens>, RowWriter<Source, kTokens, kCanQuantize>>;
  using Copier = std::conditional_t<kExperts, GatherCopier<kStageLines, kTokens>, StridedCopier<kStageLines>>;
  using Params = typename Scheduler::Params;
};

template <int kCodec, int kTile, FloatType kType>
const void* kernel_address() {
  // Under 8-bit activations the 16-bit type matters only to the epilogue, which chooses at run time.
  using Kernel = KernelOf<kCodec, kTile, kCodecs[kCodec].spec.gives_bytes() ? FloatType::kFloat16 : kType>;
  if constexpr (!is_built(kCodec, kTile) || !kCodecs[kCodec].spec.has_type(kType)) {
    return nullptr;
  } else if constexpr (kTiles[kTile].wgmma()) {
    return reinterpret_cast<const void*>(wgmma_kernel<Kernel>);
  } else {
    return reinterpret_cast<const void*>(mma_kernel<Kernel>);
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

// What every kernel's traits begin with: the constants of its config, and the weight loader of its codec.
//
// `Instance` is a row of instances/table.h as a type. It has the constants kConfig, a KernelConfig, and kType.
#pragma once

#include "gemm/loaders/marlin_weights.cuh"
#include "gemm/loaders/packed_weights.cuh"
#include "quant/dequantizer_a16.cuh"
#include "quant/dequantizer_a8.cuh"
#include "quant/dequantizer_block_scaled.cuh"

namespace humming {

template <class Instance>
struct CommonTraits {
  static constexpr KernelConfig kConfig = Instance::kConfig;
  static constexpr CodecSpec kCodec = kConfig.codec;
  static constexpr int kBlockM = kConfig.block_m;
  static constexpr int kMStep = kConfig.m_step, kMinM = kConfig.min_m;
  static constexpr int kRegisters = kConfig.registers;
  static constexpr int kStageSwizzles = kConfig.stage_swizzles, kRowBytes = kConfig.swizzle_bytes;
  static constexpr bool kCanSliceK = kConfig.can_slice_k;

  // The MMA tiles of Marlin's layout that one warp draws on. With more tokens, stores matter more than weights' loads.
  static constexpr int kMarlinSpread = kBlockM <= 32 ? 4 : kConfig.is_wide() ? 1 : 2;

  using PackedDequantizer = std::conditional_t<
      (kCodec.scale_words() > 0),
      std::conditional_t<kCodec.bits == 8, Mxfp8Dequantizer, Fp4Dequantizer<Instance::kType, kCodec.kind>>,
      std::conditional_t<kCodec.is_a8(), A8Dequantizer<kCodec.kind, kCodec.bits, kCodec.group, kCodec.fast>,
                         A16Dequantizer<Instance::kType, kCodec.kind, kCodec.bits, kCodec.group>>>;
  using WeightLoader = std::conditional_t<kCodec.layout == Layout::kPacked, PackedWeightLoader<PackedDequantizer>,
                                          MarlinWeightLoader<Instance::kType, kCodec.kind, kCodec.bits, kCodec.group,
                                                             kMarlinSpread, kCodec.layout == Layout::kMarlinUneven>>;
  using Dequantizer = typename WeightLoader::Dequantizer;

  // Calls body(width) with the narrowest width that covers so many tokens, as an integral constant.
  template <class Body>
  static HUMMING_DEVICE void with_width(int tokens, Body body) {
    with_index<kBlockM / kMStep, kMinM / kMStep - 1>((tokens - 1) / kMStep, [&](auto index) HUMMING_INLINE {
      body(std::integral_constant<int, (index.value + 1) * kMStep>{});
    });
  }
};

// Hopper's kernels add these.
template <class Instance>
struct WgmmaTraits : CommonTraits<Instance> {
  static constexpr int kConsumerRegisters = Instance::kConfig.consumer_registers;
  static constexpr int kProducerRegisters = Instance::kConfig.producer_registers;
  static constexpr bool kSharesBarriers = Instance::kConfig.shares_barriers;
  static constexpr bool kCanMulticast = Instance::kConfig.can_multicast;
};

}  // namespace humming

// Instantiates the kernels of shard HUMMING_SHARD. A quick build defines HUMMING_CODECS as the only rows to compile.
#include <utility>

#include "instances/kernels.cuh"

namespace humming {
namespace {

static_assert(HUMMING_SHARD < kShards &&
                  HUMMING_SHARD_KIND == (HUMMING_SHARD >= kA16Shards) + (HUMMING_SHARD == kSm120Shard),
              "CMakeLists.txt and table.h count the shards differently");

constexpr bool is_compiled(int codec) {
#ifdef HUMMING_CODECS
  constexpr int kChosen[] = {HUMMING_CODECS};
  if (std::ranges::count(kChosen, codec) == 0) return false;
#endif
  return shard_of(codec) == HUMMING_SHARD;
}

template <int kCodec, int... kTile>
const void* find_tile(int tile, FloatType dtype, std::integer_sequence<int, kTile...>) {
  if constexpr (is_compiled(kCodec)) {
    const void* const float16[] = {kernel_address<kCodec, kTile, FloatType::kFloat16>()...};
    const void* const bfloat16[] = {kernel_address<kCodec, kTile, FloatType::kBfloat16>()...};
    return (dtype == FloatType::kFloat16 ? float16 : bfloat16)[tile];
  }
  return nullptr;
}

template <int... kCodec>
const void* find_codec(int codec, int tile, FloatType dtype, std::integer_sequence<int, kCodec...>) {
  const void* const kernels[] = {find_tile<kCodec>(tile, dtype, std::make_integer_sequence<int, kTileCount>())...};
  return kernels[codec];
}

}  // namespace

template <int kShard>
const void* find_kernel_in_shard(int codec, int tile, FloatType dtype) {
  return find_codec(codec, tile, dtype, std::make_integer_sequence<int, kCodecCount>());
}

template const void* find_kernel_in_shard<HUMMING_SHARD>(int, int, FloatType);

}  // namespace humming

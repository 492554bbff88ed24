#include "read_tile.h"

#include <array>

#include "instances/table.h"
#include "quant/dequantizer_a16.cuh"
#include "quant/dequantizer_a8.cuh"

const humming::DeviceProfile emulator::kDevice{EMULATED_ARCH, 1, 228 << 10, 1024};

namespace humming {
namespace {

using Words = std::vector<uint32_t>;

constexpr FloatType kHalf = FloatType::kFloat16, kBrain = FloatType::kBfloat16;

// Element `index` of an A register, as tensor cores read it.
double operand_value(Operands operands, uint32_t word, int index) {
  if (operands <= Operands::kBfloat16) return emulator::widen(FloatType(operands), word >> 16 * index);
  const uint8_t byte = word >> 8 * index;
  if (operands == Operands::kInt8) return int8_t(byte);
  return emulator::minifloat_value(8, operands == Operands::kE4m3 || operands == Operands::kE4m3ByE5m2 ? 4 : 5, byte);
}

template <class Dequantizer>
std::vector<double> read_with(const Words& words, const float* largest_scales, const CodecParams& params) {
  std::vector<double> values(kBlockRows * kBlockK);
  const int bytes = words.size() * 4;
  emulator::launch(1, 128, bytes, 1, false, [&] {
    const uint32_t packed = emulator::shared_base();
    if (threadIdx.x == 0) memcpy(emulator::shared(packed, bytes, 16), words.data(), bytes);
    __syncthreads();
    const int tile = threadIdx.x / 32, lane = threadIdx.x % 32, per_word = Dequantizer::kIsA8 ? 4 : 2;
    Dequantizer dequantizer(params, tile);

    // By the PTX ISA, register i has the MMA's row lane / 4 + 8 * (i % 2), and its first or second half of k by i / 2.
    const auto add = [&](int fragment, Operands operands, float2 scales) {
      uint32_t a[4];
      dequantizer.decode(fragment, a);
      for (int i = 0; i < 4; ++i) {
        const int odd = i % 2, row = 16 * tile + lane / 4 * 2 + odd;
        const int column = (8 * fragment + i / 2 * 4 + lane % 4) * per_word;
        for (int at = 0; at < per_word; ++at) {
          values[row * kBlockK + column + at] +=
              operand_value(operands, a[i], at) * (odd ? scales.y : scales.x) * params.row_gain[odd];
        }
      }
    };
    if constexpr (Dequantizer::kScalesOperands) {
      const float* largest = largest_scales + 16 * tile + lane / 4 * 2;
      const float gain = 0x1p-9f / Dequantizer::kOperandGain;  // as the epilogue applies it
      dequantizer.set_largest_scales({largest[0], largest[1]});
      dequantizer.load(packed);
      for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment)
        add(fragment, Operands::kE4m3, {largest[0] * gain, largest[1] * gain});
    } else if constexpr (Dequantizer::kIsA8) {
      for (int pass = 0; pass < dequantizer.passes(); ++pass) {
        dequantizer.load(packed, pass);
        for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment) {
          if (dequantizer.covers(fragment))
            add(fragment, params.operands, Dequantizer::kPromotes ? dequantizer.scales() : float2{1, 1});
        }
      }
    } else {
      dequantizer.load(packed);
      for (int fragment = 0; fragment < Dequantizer::kFragments; ++fragment)
        add(fragment, Dequantizer::kOperands, {1, 1});
    }
  });
  return values;
}

using ReadTile = std::vector<double> (*)(const Words&, const float*, const CodecParams&);

template <int kCodec>
ReadTile dequantizer_of(FloatType dtype) {
  constexpr CodecSpec kSpec = kCodecs[kCodec].spec;
  if constexpr (kSpec.layout != Layout::kPacked || kSpec.block_scaled) {
    return nullptr;
  } else if constexpr (kSpec.is_a8()) {
    return read_with<A8Dequantizer<kSpec.kind, kSpec.bits, kSpec.group, kSpec.fast>>;
  } else {
    return dtype == kHalf ? read_with<A16Dequantizer<kHalf, kSpec.kind, kSpec.bits, kSpec.group>>
                          : read_with<A16Dequantizer<kBrain, kSpec.kind, kSpec.bits, kSpec.group>>;
  }
}

}  // namespace

std::vector<double> read_tile(int codec, const Format& format, const Words& words, const float* largest_scales) {
  const auto dequantizers = []<int... kCodec>(std::integer_sequence<int, kCodec...>) {
    return std::array{dequantizer_of<kCodec>...};
  }(std::make_integer_sequence<int, kCodecCount>());
  return dequantizers[codec](format.dtype)(words, largest_scales, codec_params(format, kCodecs[codec].spec.kind));
}

}  // namespace humming

// Holds the packed layout to its description in docs/architecture.md.
#include "quant/layout.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

#include "quant/repack.h"

namespace humming {
namespace {

constexpr FloatType kBrain = FloatType::kBfloat16;

Format make_format(int bits, int exponent_bits, int group_size, FloatType scale_type = kBrain,
                   ZeroPoint zero = ZeroPoint::kNone) {
  return {bits, exponent_bits, kBrain, scale_type, zero, SecondScale::kNone, false, group_size, 1};
}

TEST(Layout, PackedTilesHaveNoSpareByte) {
  EXPECT_EQ(tile_layout(make_format(4, 0, 128)).bytes(), 4096 + 64 * 2);
  EXPECT_EQ(tile_layout(make_format(3, 0, 64, kBrain, ZeroPoint::kInteger)).bytes(), 3072 + 128 * (2 + 1));
  EXPECT_EQ(tile_layout(make_format(5, 0, 32, kBrain, ZeroPoint::kFloat)).bytes(), 5120 + 256 * (2 + 2));
  EXPECT_EQ(tile_layout(make_format(8, 4, 0, FloatType::kFloat32)).bytes(), 8192);
  EXPECT_EQ(tile_layout(make_format(4, 2, 16, FloatType::kE4m3)).bytes(), 4096 + 512);
  EXPECT_EQ(tile_layout(make_format(4, 2, 32, FloatType::kE8m0)).bytes(), 4096 + 256);
}

TEST(Layout, OtherGroupSizesRepeatTheirScales) {
  EXPECT_EQ(tile_layout(make_format(4, 0, 48)).group, 16);
  EXPECT_EQ(tile_layout(make_format(4, 0, 192)).group, 64);
  EXPECT_EQ(tile_layout(make_format(4, 0, 1024)).group, 128);
}

TEST(Layout, AnInt4WordIsTheOperandOfOneMma) {
  constexpr int kColumnOfNibble[] = {0, 0, 8, 8, 1, 1, 9, 9};  // plus 2t; the even row comes first
  std::mt19937 random;
  std::vector<uint32_t> codes(64 * 16), packed(1024);
  for (uint32_t& word : codes) word = random();
  std::vector<float> scales(64, 1), tables(kRowTables * 64);
  const Repack job{{{codes.data(), 16, 1}, {scales.data(), 1, 1}},
                   {make_format(4, 0, 0, FloatType::kFloat32), {64, 128, 1}, packed.data(), tables.data()}};
  run_passes(job, [](int64_t count, const auto& pass) {
    for (int64_t item = 0; item < count; ++item) pass(item);
  });

  for (int at = 0; at < 1024; ++at) {  // [tile][half of the k-block][lane][MMA]
    const int tile = at / 256, lane = at / 4 % 32, mma = at / 128 % 2 * 4 + at % 4;
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int row = 16 * tile + lane / 4 * 2 + nibble % 2, column = 16 * mma + lane % 4 * 2 + kColumnOfNibble[nibble];
      ASSERT_EQ(packed[at] >> 4 * nibble & 15, codes[row * 16 + column / 8] >> column % 8 * 4 & 15)
          << "word " << at << ", nibble " << nibble;
    }
  }
}

TEST(Layout, LanesCoverTheCodesWithAlignedLoads) {
  for (int bits = 1; bits <= 8; ++bits) {
    std::set<int> seen;
    for (int thread = 0; thread < 128; ++thread) {
      for (int word = 0; word < 2 * bits; ++word) {
        const int index = code_word_index(false, bits, thread / 32, thread % 32, word);
        const int load_words = std::min(4, 2 * bits - word / 4 * 4);
        ASSERT_EQ(index % load_words, word % 4) << bits << " bits";
        ASSERT_TRUE(index >= 0 && index < 256 * bits && seen.insert(index).second) << bits << " bits";
      }
    }
  }
}

TEST(Layout, WholeBytesFormMatricesOfEightRowsBySixteenColumns) {
  for (int row = 0; row < 64; ++row) {
    for (int column = 0; column < 128; ++column) {
      const auto [t, word, shift] = code_place(true, 8, column % 64, row % 2);
      const int index = code_word_index(true, 8, row / 16, row % 16 / 2 * 4 + t, column / 64 * 8 + word);
      const int eight_rows = row / 16 * 2 + row % 2;
      ASSERT_EQ(4 * index + shift / 8, 1024 * eight_rows + column / 16 * 128 + row % 16 / 2 * 16 + column % 16);
    }
  }
}

TEST(Layout, EachCodeHasAFieldOfItsOwnInTheLaneThatOwnsIt) {
  for (const bool bytes : {false, true}) {
    for (const int field : {1, 2, 4, 8}) {
      std::set<std::array<int, 3>> seen;
      for (int at = 0; at < 2 * 64; ++at) {
        const int column = at / 2;
        const auto [t, word, shift] = code_place(bytes, field, column, at % 2);
        ASSERT_EQ(t, bytes ? column % 16 / 4 : column % 8 / 2);
        ASSERT_TRUE(word < field && shift < 32 && shift % field == 0 && seen.insert({t, word, shift}).second);
      }
    }
  }
}

TEST(Layout, SpareBitsHoldTheOtherCodes) {
  std::mt19937 random;
  for (int turn = 0; turn < 800; ++turn) {
    with_constant<8>(1 + turn % 8, [&](auto width) {
      constexpr int kBits = decltype(width)::value, kField = field_bits(kBits);
      uint32_t mask = 0, codes[kField], words[kField];
      for (int at = 0; at < 32; at += kField) mask |= ((1u << kBits) - 1) << at;
      for (int at = 0; at < kField; ++at) words[at] = codes[at] = random() & mask;
      fold_words<kBits>(words);
      for (int at = kBits; at < kField; ++at) words[at] = random();
      expand_words<kBits>(words);
      for (int at = 0; at < kField; ++at) ASSERT_EQ(words[at] & mask, codes[at]) << kBits << " bits";
    });
  }
}

TEST(Layout, CodingsSpellWhatTheyPromise) {
  for (int code = 0; code < 16; ++code) {
    const int value = code - 8;
    const uint32_t word = 0x11111111u * code;
    EXPECT_EQ(encode_word(Coding::kSigned, 4, word), 0x11111111u * (value & 15));
    EXPECT_EQ(encode_word(Coding::kSmallFloats, 4, word), 0x11111111u * (value < 0 ? 2 * (-value - 1) + 1 : 2 * value));
  }
  EXPECT_EQ(encode_word(Coding::kSigned, 8, 0x00'7f'80'ffu), 0x80'ff'00'7fu);
  EXPECT_EQ(encode_word(Coding::kFolded, 4, 0x76543210u), 0x75316420u);
  EXPECT_EQ(encode_word(Coding::kFolded, 4, 0x80088008u), 0x80088008u);

  std::mt19937 random;
  for (const Coding coding : {Coding::kHalves, Coding::kE2m1ForFp16, Coding::kE2m1ForBf16, Coding::kBytes,
                              Coding::kSigned, Coding::kSmallFloats, Coding::kFolded}) {
    for (int turn = 0; turn < 1000; ++turn) {
      const uint32_t word = random();
      ASSERT_EQ(decode_word(coding, 4, encode_word(coding, 4, word)), word);
    }
  }
}

TEST(Layout, ScalesAndZeroPointsFillTheRestOfAPackedTile) {
  for (const int group : {16, 32, 64, 128}) {
    for (const int scale_bytes : {1, 2, 4}) {
      for (const int zero_bytes : {0, 1, 2}) {
        const TileLayout packed{3, group, scale_bytes, zero_bytes};
        std::vector<int> uses(packed.bytes() - 3072);
        for (int at = 0; at < 64 * 128 / group; ++at) {
          for (int byte = 0; byte < scale_bytes; ++byte) ++uses.at(packed.scale_at(at % 64, at / 64) + byte - 3072);
          for (int byte = 0; byte < zero_bytes; ++byte) ++uses.at(packed.zero_at(at % 64, at / 64) + byte - 3072);
        }
        ASSERT_EQ(uses, std::vector(uses.size(), 1));
        ASSERT_EQ(packed.bytes() % 16, 0) << "bulk copies move whole 16 bytes";
      }
    }
  }
}

}  // namespace
}  // namespace humming

// Vector arithmetic in the vector extension that GCC and Clang share. The compiler turns it into
// AVX-512, AVX2 or NEON; only the sizes below depend on which.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

namespace shardwise {

// A product keeps kPanelRows x kPanelVectors sums in registers, of which there are 32 or 16.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 3;
#else
constexpr int kLanes = 4, kPanelVectors = 2;
#endif
constexpr int kPanelRows = 6;

using Index = int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
inline Vec Splat(float x) { return x - Vec{}; }
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN

// Keeps a row that sees nothing from computing infinity minus infinity.
inline Vec OrZero(Vec x) { return x == -kInfinity ? Vec{} : x; }

// e^x for x < 88, as 2^n times a polynomial. It is exactly 0 below -88, and keeps NaN.
inline Vec Exp(Vec x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  const Vec power = Max(Splat(-127), x * 1.44269504f);
  const Vec rounded = power + kRound;
  const Vec f = power - (rounded - kRound);
  Vec p = Splat(1.32647273e-3f);  // a minimax fit to 2^f on [-1/2, 1/2]
  p = p * f + 9.67151277e-3f;
  p = p * f + 5.55073374e-2f;
  p = p * f + 2.40222421e-1f;
  p = p * f + 6.93146978e-1f;
  p = p * f + 1.0f;
  return p * (Vec)((BitsVec)rounded << 23);
}

// Interleaves the first halves of a and b (Half = 0), or their second halves (Half = 1).
template <int Half, int... Lane>
Vec Zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((Half * kLanes + Lane) / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{((Half * kLanes + Lane) / 2 + Lane % 2 * kLanes)...});
#endif
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// Combines all the lanes of x with f, and leaves the result in each.
template <typename F>
Vec AcrossLanes(Vec x, F f) {
#pragma GCC unroll 4
  for (int n = 1; n < kLanes; n *= 2) x = f(Zip<0>(x, x, kEachLane), Zip<1>(x, x, kEachLane));
  return x;
}

// A matrix read one number at a time, so that either of its dimensions may be the contiguous one.
struct Scalars {
  const float* data;
  Index row_step, column_step;

  Scalars Transposed() const { return {data, column_step, row_step}; }
};

// A matrix whose rows are whole vectors.
struct Vectors {
  Vec* data;
  Index width;

  Vec* operator[](Index row) const { return data + row * width; }
  float* Floats(Index row) const { return reinterpret_cast<float*>((*this)[row]); }
  Vectors From(Index row, Index vector = 0) const { return {(*this)[row] + vector, width}; }
  Scalars AsScalars() const { return {Floats(0), width * kLanes, 1}; }
};

// Vectors that own their memory, which starts as zeros.
class Scratch : public Vectors {
 public:
  Scratch(Index rows, Index columns) : storage_(rows * CeilDiv(columns, kLanes)) {
    data = storage_.data();
    width = CeilDiv(columns, kLanes);
  }
  Scratch(Scratch&&) = default;
  void Fill(float x) { std::fill(storage_.begin(), storage_.end(), Splat(x)); }

 private:
  std::vector<Vec> storage_;
};

// Transposes a rows x columns matrix, and fills the rest of each last vector with zeros.
inline void Transpose(Vectors from, Index rows, Index columns, Vectors to) {
  for (Index r = 0; r < rows; r += kLanes) {
    for (Index c = 0; c < columns; c += kLanes) {
      Vec square[kLanes], zipped[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = r + i < rows ? from[r + i][c / kLanes] : Vec{};
      for (int n = 1; n < kLanes; n *= 2) {
        for (int i = 0; i < kLanes / 2; ++i) {
          zipped[2 * i] = Zip<0>(square[i], square[i + kLanes / 2], kEachLane);
          zipped[2 * i + 1] = Zip<1>(square[i], square[i + kLanes / 2], kEachLane);
        }
        for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
      }
      for (int i = 0; i < kLanes; ++i) {
        if (c + i < columns) to[c + i][r / kLanes] = square[i];
      }
    }
  }
}

// Adds one panel of a b to `sums`, which stay in registers. depth > 0.
template <int Rows, int Width>
[[gnu::always_inline]] inline void AddPanel(Vec (&sums)[Rows][Width], Scalars a, Vectors b,
                                            Index depth) {
  Index k = 0;
  do {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const float x = a.data[r * a.row_step + k * a.column_step];
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) sums[r][v] += x * b[k][v];
    }
  } while (++k < depth);
}

enum class Write { kSet, kAdd };

// Multiplies as many panels of Rows x Width as fit in `rows`, and then narrower ones for the rest.
template <int Rows, int Width>
void MultiplyPanels(Write write, Vectors c, Scalars a, Vectors b, Index rows, Index width,
                    Index depth) {
  if constexpr (Width > 1) {
    if (width < Width) return MultiplyPanels<Rows, Width - 1>(write, c, a, b, rows, width, depth);
  }
  for (; rows >= Rows; rows -= Rows, c = c.From(Rows), a.data += Rows * a.row_step) {
    Vec sums[Rows][Width] = {};
    AddPanel(sums, a, b, depth);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) {
        c[r][v] = write == Write::kAdd ? c[r][v] + sums[r][v] : sums[r][v];
      }
    }
  }
  if constexpr (Rows > 1) {
    if (rows > 0) MultiplyPanels<Rows - 1, Width>(write, c, a, b, rows, width, depth);
  }
}

// c = a b, or c += a b, where a is rows x depth and b is depth x width vectors. depth > 0.
inline void Multiply(Write write, Vectors c, Scalars a, Vectors b, Index rows, Index width,
                     Index depth) {
  for (Index v = 0; v < width; v += kPanelVectors) {
    MultiplyPanels<kPanelRows, kPanelVectors>(write, c.From(0, v), a, b.From(0, v), rows, width - v,
                                              depth);
  }
}

// Where a forward pass writes: see `Forward` in block.py.
struct Results {
  float *out, *peak, *total;

  // `sums` are the values, weighted by exp(score - peak), and `weight` is the weights' sum.
  void Write(Index row, Index features, const float* sums, float row_peak, float weight) const {
    peak[row] = row_peak;
    total[row] = weight == 0 ? 1 : weight;
    const float share = weight == 0 ? 0 : 1 / weight;
    for (Index h = 0; h < features; ++h) out[row * features + h] = sums[h] * share;
  }
};

enum class Format { kFloat32, kBfloat16, kFloat16 };

// An operand's memory, read as float32 whatever it holds.
struct Input {
  const char* data;
  Format format;

  Index ItemSize() const { return format == Format::kFloat32 ? 4 : 2; }

  // Copies `count` numbers from `offset` on, and fills the rest of the last vector with zeros.
  void Read(Index offset, Index count, Vec* to) const {
    const char* from = data + offset * ItemSize();
    for (; count >= kLanes; count -= kLanes, from += kLanes * ItemSize()) *to++ = Widen(from);
    if (count > 0) {
      char padded[sizeof(Vec)] = {};
      std::memcpy(padded, from, count * ItemSize());
      *to = Widen(padded);
    }
  }

  void Prefetch(Index offset, Index count) const {
    const char* from = data + offset * ItemSize();
    for (Index byte = 0; byte < count * ItemSize(); byte += 64)
      __builtin_prefetch(from + byte, 0, 2);
  }

 private:
  Vec Widen(const char* from) const {
    if (format == Format::kFloat32) {
      Vec x;
      std::memcpy(&x, from, sizeof x);
      return x;
    }
    ShortVec narrow;
    std::memcpy(&narrow, from, sizeof narrow);
    const BitsVec bits = __builtin_convertvector(narrow, BitsVec);
    if (format == Format::kBfloat16) return (Vec)(bits << 16);
    const IntVec size = (IntVec)(bits & 0x7fff);
    const IntVec subnormal = (IntVec)(__builtin_convertvector(size, Vec) * 0x1p-24f);
    const IntVec normal = (size << 13) + ((127 - 15) << 23);
    const IntVec wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
    return (Vec)((BitsVec)wide | (bits & 0x8000) << 16);
  }
};

}  // namespace shardwise

// Vector arithmetic in the vector extension that GCC and Clang share. The compiler turns it into
// AVX-512, AVX2 or NEON; only the sizes below depend on which.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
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
constexpr int kCacheLine = 64;

using Index = int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }

// Calls f(0) to f(N - 1) with no loop, so that the arrays which f indexes can live in registers.
template <int N, typename F>
[[gnu::always_inline]] inline void Unrolled(F f) {
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) f(i);
}

inline Vec Splat(float x) { return x - Vec{}; }
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN

// Replaces the -inf of a fully masked row with 0, so that score - peak is not NaN.
inline Vec OrZero(Vec x) { return x == -kInfinity ? Vec{} : x; }

// Replaces each x < 88 with e^x, as 2^n times a polynomial. It is exactly 0 below -88, and keeps
// NaN. The vectors take each step together, since one vector's steps would wait for one another.
template <int N>
[[gnu::always_inline]] inline void Exp(Vec (&x)[N]) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves n + 127 in the low bits
  // A minimax fit to 2^f on [-1/2, 1/2].
  constexpr float kFit[] = {9.67151277e-3f, 5.55073374e-2f, 2.40222421e-1f, 6.93146978e-1f, 1};
  Vec rounded[N], p[N];
  Unrolled<N>([&](int i) { x[i] = Max(Splat(-127), x[i] * 1.44269504f); });
  Unrolled<N>([&](int i) { rounded[i] = x[i] + kRound; });
  Unrolled<N>([&](int i) { x[i] -= rounded[i] - kRound, p[i] = Splat(1.32647273e-3f); });
  Unrolled<5>([&](int k) { Unrolled<N>([&](int i) { p[i] = p[i] * x[i] + kFit[k]; }); });
  Unrolled<N>([&](int i) { x[i] = p[i] * (Vec)((BitsVec)rounded[i] << 23); });
}

inline Vec Exp(Vec x) {
  Vec one[] = {x};
  Exp(one);
  return one[0];
}

// tanh x, with a small relative error even near 0, where the quotient would lose it.
inline Vec Tanh(Vec x) {
  const Vec size = Max(-x, x), square = x * x;
  const Vec e = Exp(-2 * size), quotient = (1 - e) / (1 + e);
  Vec p = Splat(62.0f / 2835);  // the Taylor series
  p = p * square - 17.0f / 315;
  p = p * square + 2.0f / 15;
  p = p * square - 1.0f / 3;
  return size < 0.3f ? x + x * square * p : x < 0 ? -quotient : quotient;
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

// Vectors that own their memory, which is not initialised unless a value is given.
class Scratch : public Vectors {
 public:
  Scratch(Index rows, Index columns)
      : size_(rows * CeilDiv(columns, kLanes)),
        storage_(size_ ? new char[size_ * sizeof(Vec) + kCacheLine] : nullptr) {
    // Aligned here, since an aligned `new` is slow enough to show with short sequences.
    const auto address = reinterpret_cast<uintptr_t>(storage_.get());
    data = reinterpret_cast<Vec*>(storage_.get() + -address % kCacheLine);
    width = CeilDiv(columns, kLanes);
  }
  Scratch(Index rows, Index columns, float x) : Scratch(rows, columns) { Fill(x); }
  void Fill(float x) { std::fill_n(data, size_, Splat(x)); }

 private:
  Index size_;
  std::unique_ptr<char[]> storage_;
};

// A queue of memory that will be needed soon. A product fetches a little of it between its panels,
// so that the wait for memory overlaps with arithmetic.
class Prefetcher {
 public:
  void Clear() { queue_.clear(), next_ = 0; }
  void Add(const void* data, Index bytes) {
    queue_.emplace_back(static_cast<const char*>(data), bytes);
  }

  void Step() {
    // `budget` is in bytes. A core stalls if it is asked to prefetch much more at once.
    for (Index budget = 768; budget > 0 && next_ < queue_.size();) {
      const auto [data, bytes] = queue_[next_++];
      for (Index byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(data + byte, 0, 2);
      budget -= bytes;
    }
  }

 private:
  std::vector<std::pair<const char*, Index>> queue_;
  size_t next_ = 0;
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
                    Index depth, Prefetcher* upcoming) {
  if constexpr (Width > 1) {
    if (width < Width) {
      return MultiplyPanels<Rows, Width - 1>(write, c, a, b, rows, width, depth, upcoming);
    }
  }
  for (; rows >= Rows; rows -= Rows, c = c.From(Rows), a.data += Rows * a.row_step) {
    if (upcoming) upcoming->Step();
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
    if (rows > 0) MultiplyPanels<Rows - 1, Width>(write, c, a, b, rows, width, depth, upcoming);
  }
}

// c = a b, or c += a b, where a is rows x depth and b is depth x width vectors. depth > 0.
inline void Multiply(Write write, Vectors c, Scalars a, Vectors b, Index rows, Index width,
                     Index depth, Prefetcher* upcoming = nullptr) {
  for (Index v = 0; v < width; v += kPanelVectors) {
    MultiplyPanels<kPanelRows, kPanelVectors>(write, c.From(0, v), a, b.From(0, v), rows, width - v,
                                              depth, upcoming);
  }
}

// Where a forward pass writes: see `Attended` in base.py.
struct Results {
  float *out, *peak, *total;

  // `sums` are the values, weighted by exp(score - peak), and `weight` is the weights' sum. If that
  // is 0, `sums` is not read.
  void Write(Index row, Index features, const float* sums, float row_peak, float weight) const {
    peak[row] = row_peak;
    total[row] = weight == 0 ? 1 : weight;
    const float share = 1 / total[row];
    float* to = out + row * features;
    if (weight == 0) return void(std::fill_n(to, features, 0.0f));
    for (Index h = 0; h < features; ++h) to[h] = sums[h] * share;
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

  void Queue(Index offset, Index count, Prefetcher& upcoming) const {
    upcoming.Add(data + offset * ItemSize(), count * ItemSize());
  }

  void Prefetch(Index offset, Index count) const {
    const char* from = data + offset * ItemSize();
    for (Index byte = 0; byte < count * ItemSize(); byte += kCacheLine)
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

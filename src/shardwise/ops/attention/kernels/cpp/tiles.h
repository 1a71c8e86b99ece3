// A tile of attention scores, as the forward and backward passes both compute it.
//
// A tile is stored transposed: one row for each key, one lane for each query. The softmax then
// works down the columns, and never has to combine the lanes of a vector.
#pragma once

#include "segments.h"
#include "simd.h"

namespace shardwise {

constexpr Index kQueryTile = 64, kKeyTile = 192;

// How many rows ahead to prefetch. One head's rows are strided, so the CPU does not prefetch them.
constexpr Index kAhead = 12;

// How to index a (batch, head, query, key) array. A broadcast dimension has a step of 0.
struct Steps {
  Index batch, head, query, key;
};

// The visible scores of one batch entry: see `Block` in base.py.
struct Band {
  int32_t queries, keys, lowest, highest;
};

struct Attention {
  Index batch, queries, keys, key_heads, group, features, value_features;
  float scale, soft_cap;          // a soft_cap of 0 is none
  Input query, key, value, bias;  // bias.data, mask and the ids are null when absent
  const uint8_t* mask;
  Steps bias_steps, mask_steps;
  const Band* bands;
  const int32_t *query_ids, *key_ids;
  std::vector<Range> segments;  // see `FindSegments`

  Index Rows() const { return queries * group; }  // of one key head: see `Head`
  Index TileRows() const { return std::min(kQueryTile, Rows()); }
  Index TileKeys() const { return std::min(kKeyTile, keys); }
};

// One key head of one batch entry. Its "rows" are the queries of all the heads that read it, in
// the order (query, head), so that those heads share each tile of keys.
struct Head {
  const Attention& a;
  Index batch, key_head;

  const Band& band() const { return a.bands[batch]; }
  Index Query(Index row) const { return row / a.group; }
  Index QueryHead(Index row) const { return key_head * a.group + row % a.group; }
  Range LiveRows() const { return {0, std::min<Index>(band().queries, a.queries) * a.group}; }

  // Offsets into a (B, T, N) array, a (B, S, K) array, and a bias or mask.
  Index RowOffset(Index row) const {
    return (batch * a.queries + Query(row)) * a.key_heads * a.group + QueryHead(row);
  }
  Index KeyOffset(Index key) const { return (batch * a.keys + key) * a.key_heads + key_head; }
  Index ScoreOffset(Steps s, Index row, Index key) const {
    return batch * s.batch + QueryHead(row) * s.head + Query(row) * s.query + key * s.key;
  }

  Range KeysSeenBy(Range rows) const {
    if (rows.Size() <= 0) return {0, 0};
    const Index first = Query(rows.begin), last = Query(rows.end - 1);
    Range keys = a.key_ids ? Range{a.keys, 0} : Range{0, a.keys};
    for (Index i = first; a.key_ids && i <= last; ++i) {
      const Range segment = a.segments[batch * a.queries + i];
      keys = {std::min(keys.begin, segment.begin), std::max(keys.end, segment.end)};
    }
    return keys.Within({0, band().keys}).Within({first + band().lowest, last + band().highest + 1});
  }

  void ReadKeys(const Input& from, Index features, Range keys, Vectors to) const {
    for (Index j = keys.begin; j < keys.end; ++j) {
      from.Prefetch(KeyOffset(std::min(j + kAhead, keys.end - 1)) * features, features);
      from.Read(KeyOffset(j) * features, features, to[j - keys.begin]);
    }
  }

  void QueueKeys(Range keys, Prefetcher& upcoming) const {
    for (Index j = keys.begin; j < keys.end; ++j) {
      a.key.Queue(KeyOffset(j) * a.features, a.features, upcoming);
      a.value.Queue(KeyOffset(j) * a.value_features, a.value_features, upcoming);
    }
  }

  void QueueRows(const Input& from, Index features, Range rows, Prefetcher& upcoming) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      from.Queue(RowOffset(row) * features, features, upcoming);
    }
  }

  // Reads `rows` of a (B, T, N, H) array times `factor`, both as they are and transposed.
  void ReadRows(const Input& from, Index features, Range rows, float factor, Vectors to,
                Vectors transposed) const {
    for (Index i = 0; i < rows.Size(); ++i) {
      from.Prefetch(RowOffset(std::min(rows.begin + i + kAhead, rows.end - 1)) * features,
                    features);
      from.Read(RowOffset(rows.begin + i) * features, features, to[i]);
      for (Index v = 0; v * kLanes < features; ++v) to[i][v] *= factor;
    }
    Transpose(to, rows.Size(), features, transposed);
  }
};

// Computes tiles of scores for one head, in memory that it reuses.
class Scores : public Scratch {
 public:
  explicit Scores(const Head& head)
      : Scratch(head.a.TileKeys(), head.a.TileRows()),
        head_(head),
        staged_(head.a.bias.data || head.a.mask ? head.a.TileRows() : 0, head.a.TileKeys()),
        turned_(head.a.bias.data || head.a.mask ? head.a.TileKeys() : 0, head.a.TileRows()) {}

  // `key` holds `keys`, and `query` holds `rows`, scaled and transposed. A masked score is -inf.
  // Returns false, having computed nothing, if they all are. `slopes` gets the cap's derivative.
  bool Compute(Range rows, Range keys, Vectors query, Vectors key, Prefetcher* upcoming,
               Vectors slopes = {}) {
    if (keys.Size() <= 0) return false;
    const Attention& a = head_.a;
    const Index width = CeilDiv(rows.Size(), kLanes);
    const Shown shown = a.mask ? ShownByMask(rows, keys) : Shown::kAll;
    if (shown == Shown::kNone) return false;
    const Shown by_ids = a.key_ids ? ShownByIds(rows, keys) : Shown::kAll;
    if (by_ids == Shown::kNone) return false;
    Multiply(Write::kSet, *this, key.AsScalars(), query, keys.Size(), width, a.features, upcoming);
    if (a.soft_cap) Cap(keys.Size(), width, slopes);
    if (a.bias.data) {
      Combine(
          rows, keys, a.bias_steps, [&](Index at, Index n, Vec* to) { a.bias.Read(at, n, to); },
          [](Vec score, Vec bias) { return score + bias; });
    }
    if (shown == Shown::kSome) {
      Combine(
          rows, keys, a.mask_steps, [&](Index at, Index n, Vec* to) { Widen(a.mask + at, n, to); },
          [](Vec score, Vec mask) { return (IntVec)mask != 0 ? score : Splat(-kInfinity); });
    }
    if (by_ids == Shown::kSome) HideOtherSegments(rows, keys);
    HideOutsideBand(rows, keys);
    return true;
  }

  // Whether these scores fill a tile, with nothing added to them and none hidden.
  bool ArePlain(Range rows, Range keys) const {
    return rows.Size() == kQueryTile && keys.Size() == kKeyTile && !head_.a.bias.data &&
           !head_.a.mask && !head_.a.soft_cap && AreInsideBand(rows, keys) &&
           (!head_.a.key_ids || ShownByIds(rows, keys) == Shown::kAll);
  }

 private:
  enum class Shown { kNone, kSome, kAll };

  Shown ShownByMask(Range rows, Range keys) const {
    const Steps steps = head_.a.mask_steps;
    const Index count = steps.key ? keys.Size() : 1;
    bool any = false, all = true;
    for (Index row = rows.begin; row < rows.end && (all || !any); ++row) {
      const uint8_t* mask = head_.a.mask + head_.ScoreOffset(steps, row, keys.begin);
      all = all && !std::memchr(mask, 0, count);
      any = any || mask[0] || std::memcmp(mask, mask + 1, count - 1);
    }
    return all ? Shown::kAll : any ? Shown::kSome : Shown::kNone;
  }

  // The ids of one vector of `rows`. Lanes past the last row repeat it.
  IntVec QueryIds(Range rows, Index v) const {
    IntVec ids;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Index row = std::min(rows.begin + v * kLanes + lane, rows.end - 1);
      ids[lane] = head_.a.query_ids[head_.batch * head_.a.queries + head_.Query(row)];
    }
    return ids;
  }
  const int32_t* KeyIds() const { return head_.a.key_ids + head_.batch * head_.a.keys; }

  Shown ShownByIds(Range rows, Range keys) const {
    IntVec any = {}, all = ~any;
    for (Index v = 0; v * kLanes < rows.Size(); ++v) {
      const IntVec ids = QueryIds(rows, v);
      for (Index j = keys.begin; j < keys.end; ++j) {
        any |= ids == KeyIds()[j];
        all &= ids == KeyIds()[j];
      }
    }
    for (int lane = 1; lane < kLanes; ++lane) any[0] |= any[lane], all[0] &= all[lane];
    return all[0] ? Shown::kAll : any[0] ? Shown::kSome : Shown::kNone;
  }

  void HideOtherSegments(Range rows, Range keys) {
    const int32_t* key_ids = KeyIds() + keys.begin;
    for (Index v = 0; v * kLanes < rows.Size(); ++v) {
      const IntVec ids = QueryIds(rows, v);
      for (Index j = 0; j < keys.Size(); ++j) {
        (*this)[j][v] = ids == key_ids[j] ? (*this)[j][v] : Splat(-kInfinity);
      }
    }
  }

  void Cap(Index keys, Index vectors, Vectors slopes) {
    const float cap = head_.a.soft_cap, inverse = 1 / cap;
    for (Index j = 0; j < keys; ++j) {
      for (Index v = 0; v < vectors; ++v) {
        const Vec tanh = Tanh((*this)[j][v] * inverse);
        (*this)[j][v] = cap * tanh;
        if (slopes.data) slopes[j][v] = 1 - tanh * tanh;
      }
    }
  }

  static void Widen(const uint8_t* mask, Index count, Vec* to) {
    std::copy_n(mask, count, reinterpret_cast<int32_t*>(to));
  }

  // Replaces each score with f(score, x), for the x that `read` fetches from a bias or mask.
  template <typename Read, typename F>
  void Combine(Range rows, Range keys, Steps steps, Read read, F f) {
    const Index count = steps.key ? keys.Size() : 1;
    for (Index i = 0; i < rows.Size(); ++i) {
      read(head_.ScoreOffset(steps, rows.begin + i, keys.begin), count, staged_[i]);
    }
    Transpose(staged_, rows.Size(), count, turned_);
    for (Index j = 0; j < keys.Size(); ++j) {
      for (Index v = 0; v * kLanes < rows.Size(); ++v) {
        (*this)[j][v] = f((*this)[j][v], turned_[steps.key ? j : 0][v]);
      }
    }
  }

  bool AreInsideBand(Range rows, Range keys) const {
    return keys.begin - head_.Query(rows.end - 1) >= head_.band().lowest &&
           keys.end - 1 - head_.Query(rows.begin) <= head_.band().highest;
  }

  void HideOutsideBand(Range rows, Range keys) {
    if (AreInsideBand(rows, keys)) return;
    const Band& band = head_.band();
    for (Index v = 0; v * kLanes < rows.Size(); ++v) {
      IntVec distance;
      for (int lane = 0; lane < kLanes; ++lane) {
        distance[lane] = keys.begin - head_.Query(rows.begin + v * kLanes + lane);
      }
      for (Index j = 0; j < keys.Size(); ++j, distance += 1) {
        const Vec score = distance < band.lowest ? Splat(-kInfinity) : (*this)[j][v];
        (*this)[j][v] = distance > band.highest ? Splat(-kInfinity) : score;
      }
    }
  }

  const Head& head_;
  Scratch staged_, turned_;
};

// How many rows a task takes when so many are left to do. More of them share each tile of keys
// that it reads; fewer keep all the threads busy to the end.
inline Index RowsInTask(Index left, Index threads) {
  return kQueryTile * std::clamp<Index>(CeilDiv(left / kQueryTile, 2 * threads), 1, 16);
}

}  // namespace shardwise

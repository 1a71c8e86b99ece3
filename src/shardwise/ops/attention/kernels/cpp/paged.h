// One decode step over a paged cache. There are too few queries to fill a vector's lanes, so here
// the lanes are tokens. The time goes on reading the cache, which is done once.
#pragma once

#include "simd.h"
#include "workers.h"

namespace shardwise {

// See `PagedBlock` in decode.py. A "run" is `group` consecutive query heads that read one key head.
struct Paged {
  Index batch, runs, group, features, key_heads, pages, page_size, pages_per_sequence;
  float scale, soft_cap;  // a soft_cap of 0 is none
  Input query, key, value;
  const int32_t *lengths, *page_indices, *head_indices;
};

// The offset in the cache of each token that a run sees. Every index is checked here.
inline std::vector<Index> FindTokens(const Paged& p, Index batch, Index run) {
  std::vector<Index> offsets;
  const Index head = p.head_indices[run];
  if (head < 0 || head >= p.key_heads) return offsets;
  for (Index i = 0; i < p.pages_per_sequence && i * p.page_size < p.lengths[batch]; ++i) {
    const Index page = p.page_indices[batch * p.pages_per_sequence + i];
    if (page < 0 || page >= p.pages) continue;
    const Index filled = std::min(p.page_size, p.lengths[batch] - i * p.page_size);
    for (Index slot = 0; slot < filled; ++slot) {
      offsets.push_back(((head * p.pages + page) * p.page_size + slot) * p.features);
    }
  }
  return offsets;
}

inline void DecodeRun(const Paged& p, Index batch, Index run, Results results) {
  constexpr Index kTokens = 64, kAhead = 8;
  const Index first = (batch * p.runs + run) * p.group;
  const std::vector<Index> offsets = FindTokens(p, batch, run);
  const Index length = offsets.size();

  Scratch query(p.group, p.features), out(p.group, p.features, 0), scores(p.group, kTokens);
  Scratch key(kTokens, p.features), key_t(p.features, kTokens), value(kTokens, p.features);
  Scratch peak(p.group, kLanes, -kInfinity), total(p.group, kLanes, 0);
  for (Index g = 0; g < p.group; ++g) p.query.Read((first + g) * p.features, p.features, query[g]);

  for (Index start = 0; start < length; start += kTokens) {
    const Index tokens = std::min(kTokens, length - start);
    for (Index j = 0; j < tokens; ++j) {
      // The processor cannot guess where the next page lies.
      const Index ahead = offsets[std::min(start + j + kAhead, length - 1)];
      p.key.Prefetch(ahead, p.features);
      p.value.Prefetch(ahead, p.features);
      p.key.Read(offsets[start + j], p.features, key[j]);
      p.value.Read(offsets[start + j], p.features, value[j]);
    }
    const Index width = CeilDiv(tokens, kLanes);
    Transpose(key, tokens, p.features, key_t);
    Multiply(Write::kSet, scores, query.AsScalars(), key_t, p.group, width, p.features);
    for (Index g = 0; g < p.group; ++g) {
      for (Index v = 0; v < width; ++v) scores[g][v] *= p.scale;
      for (Index v = 0; p.soft_cap && v < width; ++v) {
        scores[g][v] = p.soft_cap * Tanh(scores[g][v] / p.soft_cap);
      }
      std::fill(scores.Floats(g) + tokens, scores.Floats(g) + width * kLanes, -kInfinity);
      Vec highest = peak[g][0];
      for (Index v = 0; v < width; ++v) highest = Max(highest, scores[g][v]);
      highest = AcrossLanes(highest, Max);
      const Vec shift = OrZero(highest), decay = Exp(peak[g][0] - shift);
      Vec sum = {};
      for (Index v = 0; v < width; ++v) sum += scores[g][v] = Exp(scores[g][v] - shift);
      for (Index v = 0; v < out.width; ++v) out[g][v] *= decay;
      total[g][0] = total[g][0] * decay + sum;
      peak[g][0] = highest;
    }
    Multiply(Write::kAdd, out, scores.AsScalars(), value, p.group, out.width, tokens);
  }

  for (Index g = 0; g < p.group; ++g) {
    const float sum = AcrossLanes(total[g][0], std::plus<Vec>())[0];
    results.Write(first + g, p.features, out.Floats(g), peak.Floats(g)[0], sum);
  }
}

inline void Decode(const Paged& p, const Workers& workers, Results results) {
  workers.Run(p.batch * p.runs,
              [&](Index task) { DecodeRun(p, task / p.runs, task % p.runs, results); });
}

}  // namespace shardwise

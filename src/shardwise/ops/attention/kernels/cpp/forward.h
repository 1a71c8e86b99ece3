// The forward pass: a softmax that is brought up to date after each tile of keys.
#pragma once

#include "tiles.h"
#include "workers.h"

namespace shardwise {

// A tile of queries, and their softmax over the keys so far. All but `out` are transposed, like
// the scores.
struct ForwardTile {
  Range rows;
  Scratch query, out, peak, total;

  ForwardTile(const Attention& a, Range rows)
      : rows(rows),
        query(a.features, rows.Size()),
        out(rows.Size(), a.value_features),
        peak(1, rows.Size(), -kInfinity),
        total(1, rows.Size(), 0) {}

  void Absorb(Vectors scores, Vectors value, Index keys, Prefetcher& upcoming) {
    Vec decay[kQueryTile / kLanes];
    Index v = 0;
    for (; v + 4 <= peak.width; v += 4) ToWeights<4>(scores, keys, v, decay);
    for (; v < peak.width; ++v) ToWeights<1>(scores, keys, v, decay);
    for (Index i = 0; !is_empty_ && i < rows.Size(); ++i) {
      for (Index h = 0; h < out.width; ++h) out[i][h] *= decay[i / kLanes][i % kLanes];
    }
    AddValues(scores, value, keys, upcoming);
  }

  // A faster way for a plain tile. It keeps the old peak, so each score becomes a weight while it
  // is still in a register. Absorbs nothing, and returns false, if some row has no peak yet or has
  // a score far above it.
  bool AbsorbAtOldPeak(Vectors key, Vectors value, const Attention& a, Vectors weights,
                       Prefetcher& upcoming) {
    constexpr float kHeadroom = 8;
    constexpr int kVectors = kQueryTile / kLanes;
    constexpr int kWidth = kVectors % kPanelVectors == 0 ? kPanelVectors : kPanelVectors - 1;
    static_assert(kVectors % kWidth == 0 && kKeyTile % kPanelRows == 0);
    if (std::count(peak.Floats(0), peak.Floats(0) + kQueryTile, -kInfinity) > 0) return false;

    Vec sum[kVectors] = {}, excess = {};
    for (int first = 0; first < kVectors; first += kWidth) {
      for (Index j = 0; j < kKeyTile; j += kPanelRows) {
        Vec scores[kPanelRows][kWidth] = {};
        AddPanel(scores, key.From(j).AsScalars(), query.From(0, first), a.features);
        Unrolled<kPanelRows>([&](int r) {
          Unrolled<kWidth>([&](int v) {
            scores[r][v] -= peak[0][first + v];
            excess = Max(scores[r][v], excess);  // in this order, one row's NaN hides nothing
          });
          Exp(scores[r]);
          Unrolled<kWidth>(
              [&](int v) { sum[first + v] += weights[j + r][first + v] = scores[r][v]; });
        });
      }
    }
    if (AcrossLanes(excess, Max)[0] > kHeadroom) return false;
    for (int v = 0; v < kVectors; ++v) total[0][v] += sum[v];
    AddValues(weights, value, kKeyTile, upcoming);
    return true;
  }

 private:
  // Raises the peaks of N vectors of rows from `first` on, and turns their scores into weights.
  template <int N>
  void ToWeights(Vectors scores, Index keys, Index first, Vec* decay) {
    Vec shift[N], sum[N] = {};
    Unrolled<N>([&](int v) { shift[v] = peak[0][first + v]; });
    for (Index j = 0; j < keys; ++j) {
      Unrolled<N>([&](int v) { shift[v] = Max(shift[v], scores[j][first + v]); });
    }
    for (int v = 0; v < N; ++v) {
      decay[first + v] = Exp(peak[0][first + v] - OrZero(shift[v]));
      peak[0][first + v] = shift[v];
      shift[v] = OrZero(shift[v]);
    }
    for (Index j = 0; j < keys; ++j) {
      Vec x[N];
      Unrolled<N>([&](int v) { x[v] = scores[j][first + v] - shift[v]; });
      Exp(x);
      Unrolled<N>([&](int v) { sum[v] += scores[j][first + v] = x[v]; });
    }
    for (int v = 0; v < N; ++v)
      total[0][first + v] = total[0][first + v] * decay[first + v] + sum[v];
  }

  void AddValues(Vectors weights, Vectors value, Index keys, Prefetcher& upcoming) {
    const Write write = std::exchange(is_empty_, false) ? Write::kSet : Write::kAdd;
    Multiply(write, out, weights.AsScalars().Transposed(), value, rows.Size(), out.width, keys,
             &upcoming);
  }

  bool is_empty_ = true;
};

// Some rows of one head.
struct ForwardJob {
  Head head;
  Range rows;

  // Queues what the job reads before its first product.
  void QueueStart(Prefetcher& upcoming) const {
    const Range seen = head.KeysSeenBy(rows);
    head.QueueRows(head.a.query, head.a.features, rows, upcoming);
    head.QueueKeys(seen.Within({seen.begin, seen.begin + kKeyTile}), upcoming);
  }
};

// `next` is the job that this thread will do after this one, or null.
inline void ForwardRows(const ForwardJob& job, const ForwardJob* next, Results results,
                        Prefetcher& upcoming) {
  const auto& [head, all_rows] = job;
  const Index features = head.a.value_features;
  const Range rows = all_rows.Within(head.LiveRows());
  const Range seen = head.KeysSeenBy(rows);
  const Index first_blind = seen.Size() > 0 ? rows.end : all_rows.begin;
  for (Index row = first_blind; row < all_rows.end; ++row) {
    results.Write(head.RowOffset(row), features, nullptr, -kInfinity, 0);
  }
  if (seen.Size() <= 0) return;

  Scratch key(head.a.TileKeys(), head.a.features), value(head.a.TileKeys(), features);
  Scratch staged(head.a.TileRows(), head.a.features);
  Scores scores(head);
  std::vector<ForwardTile> tiles;
  for (Index row = rows.begin; row < rows.end; row += kQueryTile) {
    ForwardTile& tile = tiles.emplace_back(head.a, rows.Within({row, row + kQueryTile}));
    head.ReadRows(head.a.query, head.a.features, tile.rows, head.a.scale, staged, tile.query);
  }

  for (Index t = seen.begin / kKeyTile; t * kKeyTile < seen.end; ++t) {
    const Range held = seen.Within({t * kKeyTile, (t + 1) * kKeyTile});
    head.ReadKeys(head.a.key, head.a.features, held, key);
    head.ReadKeys(head.a.value, features, held, value);
    upcoming.Clear();
    head.QueueKeys(seen.Within({held.end, held.end + kKeyTile}), upcoming);
    if (held.end == seen.end) {
      head.QueueRows({reinterpret_cast<char*>(results.out), Format::kFloat32}, features, rows,
                     upcoming);
      if (next) next->QueueStart(upcoming);
    }
    for (ForwardTile& tile : tiles) {
      const Range keys = head.KeysSeenBy(tile.rows).Within(held);
      const Index skipped = std::min(keys.begin, held.end) - held.begin;
      if (scores.ArePlain(tile.rows, keys) &&
          tile.AbsorbAtOldPeak(key, value, head.a, scores, upcoming)) {
        continue;
      }
      if (scores.Compute(tile.rows, keys, tile.query, key.From(skipped), &upcoming)) {
        tile.Absorb(scores, value.From(skipped), keys.Size(), upcoming);
      }
    }
  }

  for (const ForwardTile& tile : tiles) {
    for (Index i = 0; i < tile.rows.Size(); ++i) {
      results.Write(head.RowOffset(tile.rows.begin + i), features, tile.out.Floats(i),
                    tile.peak.Floats(0)[i], tile.total.Floats(0)[i]);
    }
  }
}

inline void Forward(const Attention& a, const Workers& workers, Results results) {
  std::vector<ForwardJob> jobs;
  const Index heads = a.batch * a.key_heads;
  for (Index head = 0; head < heads; ++head) {
    // The last rows go first: under a causal mask they take longest.
    for (Index end = a.Rows(); end > 0; end = jobs.back().rows.begin) {
      const Index size = RowsInTask((heads - 1 - head) * a.Rows() + end, workers.threads);
      const Index begin = std::max<Index>(CeilDiv(end, kQueryTile) * kQueryTile - size, 0);
      jobs.push_back({{a, head / a.key_heads, head % a.key_heads}, {begin, end}});
    }
  }
  // A task is a run of jobs, so that each job can prefetch for the next. The last runs are short.
  const Index count = jobs.size();
  std::vector<Range> runs;
  for (Index begin = 0; begin < count; begin = runs.back().end) {
    runs.push_back(
        {begin, begin + std::clamp<Index>((count - begin) / (8 * workers.threads), 1, 16)});
  }
  workers.Run(runs.size(), [&](Index task) {
    Prefetcher upcoming;
    for (Index i = runs[task].begin; i < runs[task].end; ++i) {
      ForwardRows(jobs[i], i + 1 < runs[task].end ? &jobs[i + 1] : nullptr, results, upcoming);
    }
  });
}

}  // namespace shardwise

// The forward pass: a softmax that is brought up to date after each tile of keys.
#pragma once

#include "tiles.h"
#include "workers.h"

namespace shardwise {

// A tile of queries, and their softmax over the keys so far. All are transposed, like the scores.
struct ForwardTile {
  Range rows;
  Scratch query, out, peak, total;

  ForwardTile(Range rows, Index features)
      : rows(rows),
        query(features, rows.Size()),
        out(features, rows.Size()),
        peak(1, rows.Size()),
        total(1, rows.Size()) {
    peak.Fill(-kInfinity);
  }

  void Absorb(Vectors scores, Vectors value, Index keys, Index features) {
    for (Index v = 0; v < out.width; ++v) {
      Vec even = peak[0][v], odd = scores[keys - 1][v];  // two chains hide the latency of Max
      for (Index j = 0; j + 1 < keys; j += 2) {
        even = Max(even, scores[j][v]);
        odd = Max(odd, scores[j + 1][v]);
      }
      const Vec shift = OrZero(Max(even, odd));
      const Vec decay = Exp(peak[0][v] - shift);
      Vec sum = {};
      for (Index j = 0; j < keys; ++j) sum += scores[j][v] = Exp(scores[j][v] - shift);
      for (Index h = 0; h < features; ++h) out[h][v] *= decay;
      total[0][v] = total[0][v] * decay + sum;
      peak[0][v] = Max(even, odd);
    }
    AddValues(scores, value, keys, features);
  }

  // A faster way for a plain tile. It keeps the old peak, so each score becomes a weight while it
  // is still in a register. Absorbs nothing, and returns false, if some row has no peak yet or has
  // a score far above it.
  bool AbsorbAtOldPeak(Vectors key, Vectors value, Index features, Vectors weights) {
    constexpr float kHeadroom = 8;
    constexpr int kVectors = kQueryTile / kLanes;
    constexpr int kWidth = kVectors % kPanelVectors == 0 ? kPanelVectors : kPanelVectors - 1;
    static_assert(kVectors % kWidth == 0 && kKeyTile % kPanelRows == 0);
    if (std::count(peak.Floats(0), peak.Floats(0) + kQueryTile, -kInfinity) > 0) return false;

    Vec sum[kVectors] = {}, excess = {};
    for (int first = 0; first < kVectors; first += kWidth) {
      for (Index j = 0; j < kKeyTile; j += kPanelRows) {
        Vec scores[kPanelRows][kWidth] = {};
        AddPanel(scores, key.From(j).AsScalars(), query.From(0, first), features);
#pragma GCC unroll 8
        for (int r = 0; r < kPanelRows; ++r) {
#pragma GCC unroll 8
          for (int v = 0; v < kWidth; ++v) {
            const Vec above_peak = scores[r][v] - peak[0][first + v];
            excess = Max(above_peak, excess);  // in this order, one row's NaN hides nothing
            sum[first + v] += weights[j + r][first + v] = Exp(above_peak);
          }
        }
      }
    }
    if (AcrossLanes(excess, Max)[0] > kHeadroom) return false;
    for (int v = 0; v < kVectors; ++v) total[0][v] += sum[v];
    AddValues(weights, value, kKeyTile, features);
    return true;
  }

 private:
  void AddValues(Vectors weights, Vectors value, Index keys, Index features) {
    Multiply(Write::kAdd, out, value.AsScalars().Transposed(), weights, features, out.width, keys);
  }
};

inline void ForwardRows(const Head& head, Range all_rows, Results results) {
  const Index features = head.a.features;
  const Range rows = all_rows.Within(head.LiveRows());
  const Range seen = head.KeysSeenBy(rows);
  const Index first_blind = seen.Size() > 0 ? rows.end : all_rows.begin;
  Scratch staged(head.a.TileRows(), features);
  for (Index row = first_blind; row < all_rows.end; ++row) {
    results.Write(head.RowOffset(row), features, staged.Floats(0), -kInfinity, 0);
  }
  if (seen.Size() <= 0) return;

  Scratch key(head.a.TileKeys(), features), value(head.a.TileKeys(), features);
  Scores scores(head);
  std::vector<ForwardTile> tiles;
  for (Index row = rows.begin; row < rows.end; row += kQueryTile) {
    ForwardTile& tile = tiles.emplace_back(rows.Within({row, row + kQueryTile}), features);
    head.ReadRows(head.a.query, tile.rows, head.a.scale, staged, tile.query);
  }

  for (Index t = seen.begin / kKeyTile; t * kKeyTile < seen.end; ++t) {
    const Range held = seen.Within({t * kKeyTile, (t + 1) * kKeyTile});
    head.ReadKeys(head.a.key, held, key);
    head.ReadKeys(head.a.value, held, value);
    for (ForwardTile& tile : tiles) {
      const Range keys = head.KeysSeenBy(tile.rows).Within(held);
      const Index skipped = std::min(keys.begin, held.end) - held.begin;
      if (scores.ArePlain(tile.rows, keys) && tile.AbsorbAtOldPeak(key, value, features, scores)) {
        continue;
      }
      if (scores.Compute(tile.rows, keys, tile.query, key.From(skipped))) {
        tile.Absorb(scores, value.From(skipped), keys.Size(), features);
      }
    }
  }

  for (const ForwardTile& tile : tiles) {
    Transpose(tile.out, features, tile.rows.Size(), staged);
    for (Index i = 0; i < tile.rows.Size(); ++i) {
      results.Write(head.RowOffset(tile.rows.begin + i), features, staged.Floats(i),
                    tile.peak.Floats(0)[i], tile.total.Floats(0)[i]);
    }
  }
}

inline void Forward(const Attention& a, const Workers& workers, Results results) {
  std::vector<std::pair<Head, Range>> tasks;
  for (Index heads = a.batch * a.key_heads - 1; heads >= 0; --heads) {
    // The last rows go first: under a causal mask they take longest.
    for (Index end = a.Rows(); end > 0; end = tasks.back().second.begin) {
      const Index size = RowsInTask(heads * a.Rows() + end, workers.threads);
      const Index begin = std::max<Index>(CeilDiv(end, kQueryTile) * kQueryTile - size, 0);
      tasks.push_back({{a, heads / a.key_heads, heads % a.key_heads}, {begin, end}});
    }
  }
  workers.Run(tasks.size(),
              [&](Index i) { ForwardRows(tasks[i].first, tasks[i].second, results); });
}

}  // namespace shardwise

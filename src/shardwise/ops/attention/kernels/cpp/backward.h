// The backward pass: each tile of weights is computed again from the log-sum-exp, and used at once.
#pragma once

#include <numeric>

#include "tiles.h"
#include "workers.h"

namespace shardwise {

struct Gradients {
  const float *lse, *delta;
  Input dout;
  float *dquery, *dkey, *dvalue, *dbias;  // sums, which start at zero; dbias is null if unwanted
};

// A tile of queries. A name that ends in _t is transposed, like the scores.
struct BackwardTile {
  Range rows;
  Scratch query, dout, query_t, dout_t, dquery_t, lse, delta;

  BackwardTile(const Head& head, const Gradients& g, Range rows)
      : rows(rows),
        query(rows.Size(), head.a.features),
        dout(rows.Size(), head.a.value_features),
        query_t(head.a.features, rows.Size()),
        dout_t(head.a.value_features, rows.Size()),
        dquery_t(head.a.features, rows.Size(), 0),
        lse(1, rows.Size(), 0),
        delta(1, rows.Size(), 0) {
    head.ReadRows(head.a.query, head.a.features, rows, head.a.scale, query, query_t);
    head.ReadRows(g.dout, head.a.value_features, rows, 1, dout, dout_t);
    for (Index i = 0; i < rows.Size(); ++i) {
      lse.Floats(0)[i] = g.lse[head.RowOffset(rows.begin + i)];
      delta.Floats(0)[i] = g.delta[head.RowOffset(rows.begin + i)];
    }
  }

  // Turns scores into weights, and the weights' cotangent into the scores'.
  void ThroughSoftmax(Vectors scores, Vectors cotangent, Index keys) const {
    Index v = 0;
    for (; v + 4 <= lse.width; v += 4) ThroughSoftmax<4>(scores, cotangent, keys, v);
    for (; v < lse.width; ++v) ThroughSoftmax<1>(scores, cotangent, keys, v);
  }

 private:
  template <int N>
  void ThroughSoftmax(Vectors scores, Vectors cotangent, Index keys, Index first) const {
    Vec shift[N], weights[N];
    Unrolled<N>([&](int v) { shift[v] = OrZero(lse[0][first + v]); });
    for (Index j = 0; j < keys; ++j) {
      Unrolled<N>([&](int v) { weights[v] = scores[j][first + v] - shift[v]; });
      Exp(weights);
      Unrolled<N>([&](int v) {
        scores[j][first + v] = weights[v];
        cotangent[j][first + v] = weights[v] * (cotangent[j][first + v] - delta[0][first + v]);
      });
    }
  }
};

inline void AddTo(float* total, const float* part, Index count, float factor = 1) {
  for (Index i = 0; i < count; ++i) total[i] += factor * part[i];
}

inline void AddToBias(const Head& head, float* dbias, Range rows, Range keys, Vectors dscores,
                      Vectors staged) {
  Transpose(dscores, keys.Size(), rows.Size(), staged);
  for (Index i = 0; i < rows.Size(); ++i) {
    float* total = dbias + head.ScoreOffset(head.a.bias_steps, rows.begin + i, keys.begin);
    if (head.a.bias_steps.key) {
      AddTo(total, staged.Floats(i), keys.Size());
    } else {
      *total += std::accumulate(staged.Floats(i), staged.Floats(i) + keys.Size(), 0.0f);
    }
  }
}

// Adds the terms of `rows` with every tile of keys whose number is `part` modulo `parts`.
inline void BackwardRows(const Head& head, const Gradients& g, Range rows, Index part,
                         Index parts) {
  const Attention& a = head.a;
  const Range seen = head.KeysSeenBy(rows);
  if (seen.Size() <= 0) return;

  Scratch key(a.TileKeys(), a.features), value(a.TileKeys(), a.value_features);
  Scratch dkey(a.TileKeys(), a.features), dvalue(a.TileKeys(), a.value_features);
  Scratch dscores(a.TileKeys(), a.TileRows()), dbias(g.dbias ? a.TileRows() : 0, a.TileKeys());
  Scratch slopes(a.soft_cap ? a.TileKeys() : 0, a.TileRows());
  Scores scores(head);
  std::vector<BackwardTile> tiles;
  for (Index row = rows.begin; row < rows.end; row += kQueryTile) {
    tiles.emplace_back(head, g, rows.Within({row, row + kQueryTile}));
  }

  for (Index t = seen.begin / kKeyTile; t * kKeyTile < seen.end; ++t) {
    if (t % parts != part) continue;
    const Range held = seen.Within({t * kKeyTile, (t + 1) * kKeyTile});
    head.ReadKeys(a.key, a.features, held, key);
    head.ReadKeys(a.value, a.value_features, held, value);
    dkey.Fill(0);
    dvalue.Fill(0);
    for (const BackwardTile& tile : tiles) {
      const Range keys = head.KeysSeenBy(tile.rows).Within(held);
      const Index skipped = std::min(keys.begin, held.end) - held.begin;
      if (!scores.Compute(tile.rows, keys, tile.query_t, key.From(skipped), nullptr, slopes))
        continue;
      const Index n = keys.Size(), m = tile.rows.Size(), width = tile.query_t.width;
      Multiply(Write::kSet, dscores, value.From(skipped).AsScalars(), tile.dout_t, n, width,
               a.value_features);
      tile.ThroughSoftmax(scores, dscores, n);
      if (g.dbias) AddToBias(head, g.dbias, tile.rows, keys, dscores, dbias);
      for (Index j = 0; a.soft_cap && j < n; ++j) {
        for (Index v = 0; v < width; ++v) dscores[j][v] *= slopes[j][v];
      }
      Multiply(Write::kAdd, tile.dquery_t, key.From(skipped).AsScalars().Transposed(), dscores,
               a.features, width, n);
      Multiply(Write::kAdd, dkey.From(skipped), dscores.AsScalars(), tile.query, n, key.width, m);
      Multiply(Write::kAdd, dvalue.From(skipped), scores.AsScalars(), tile.dout, n, value.width, m);
    }
    for (Index j = 0; j < held.Size(); ++j) {
      const Index offset = head.KeyOffset(held.begin + j);
      AddTo(g.dkey + offset * a.features, dkey.Floats(j), a.features);
      AddTo(g.dvalue + offset * a.value_features, dvalue.Floats(j), a.value_features);
    }
  }

  for (const BackwardTile& tile : tiles) {
    Transpose(tile.dquery_t, a.features, tile.rows.Size(), tile.query);
    for (Index i = 0; i < tile.rows.Size(); ++i) {
      float* total = g.dquery + head.RowOffset(tile.rows.begin + i) * a.features;
      AddTo(total, tile.query.Floats(i), a.features, a.scale);
    }
  }
}

// No two tasks ever add to one number at the same time, so there are no locks and the sums are
// the same on every run. Heads are independent, unless they share a bias whose gradient is wanted:
// then one task takes them in turn. Where that leaves too few tasks, the queries and the keys are
// each split into `parts` interleaved sets of tiles, and every round pairs the sets in a new way.
inline void Backward(const Attention& a, const Workers& workers, const Gradients& g) {
  const Steps shared = g.dbias ? a.bias_steps : Steps{1, 1, 1, 1};
  const Index batch_tasks = shared.batch ? a.batch : 1, head_tasks = shared.head ? a.key_heads : 1;
  const Index independent = batch_tasks * head_tasks;
  // The heads of a group may share a row of the bias, so they stay in one task.
  const Index unit = g.dbias ? a.group : 1;
  const Index step = CeilDiv(RowsInTask(independent * a.Rows(), workers.threads), unit) * unit;
  const Index most_parts = std::min(CeilDiv(a.Rows(), step), CeilDiv(a.keys, kKeyTile));
  const bool enough = independent >= 4 * workers.threads || !(shared.query || shared.key);
  const Index parts =
      enough ? 1 : std::min(most_parts, workers.threads / std::gcd(workers.threads, independent));

  for (Index round = 0; round < parts; ++round) {
    workers.Run(independent * parts, [&](Index task) {
      const Index part = task % parts, heads = task / parts;
      for (Index b = heads / head_tasks; b < a.batch; b += batch_tasks) {
        for (Index k = heads % head_tasks; k < a.key_heads; k += head_tasks) {
          const Head head{a, b, k};
          const Range live = head.LiveRows();
          for (Index row = part * step; row < live.end; row += parts * step) {
            BackwardRows(head, g, live.Within({row, row + step}), (part + round) % parts, parts);
          }
        }
      }
    });
  }
}

}  // namespace shardwise

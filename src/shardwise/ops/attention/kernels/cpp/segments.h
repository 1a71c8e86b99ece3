// Where the keys of each query's segment lie, so that the tiles of other segments are skipped.
#pragma once

#include <unordered_map>

#include "simd.h"

namespace shardwise {

struct Range {
  Index begin, end;

  Index Size() const { return end - begin; }
  Range Within(Range r) const { return {std::max(begin, r.begin), std::min(end, r.end)}; }
};

// For each query of each batch entry, the range from the first key with its id to the last one.
// With no such key it is {keys, 0}, which widens no other range.
inline std::vector<Range> FindSegments(const int32_t* query_ids, const int32_t* key_ids,
                                       Index batch, Index queries, Index keys) {
  std::vector<Range> found;
  for (Index b = 0; b < batch; ++b, query_ids += queries, key_ids += keys) {
    std::unordered_map<int32_t, Range> of_id;
    for (Index j = 0; j < keys; ++j)
      of_id.try_emplace(key_ids[j], Range{j}).first->second.end = j + 1;
    for (Index i = 0; i < queries; ++i) {
      const auto entry = of_id.find(query_ids[i]);
      found.push_back(entry == of_id.end() ? Range{keys, 0} : entry->second);
    }
  }
  return found;
}

}  // namespace shardwise

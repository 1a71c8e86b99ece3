// The XLA FFI handlers. Each checks its buffers against one another before a kernel reads them.

#include <stdexcept>
#include <string>

#include "backward.h"
#include "forward.h"
#include "paged.h"
#include "xla/ffi/api/ffi.h"

namespace shardwise {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Shape = std::vector<Index>;

void Require(bool holds, const char* name, const char* demand) {
  if (!holds) throw std::invalid_argument(std::string(name) + " must " + demand);
}

Shape ShapeOf(const Buffer& buffer) {
  return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
}

Shape ShapeOf(const Buffer& buffer, const char* name, size_t rank) {
  Require(buffer.dimensions().size() == rank, name,
          ("have " + std::to_string(rank) + " dimensions").c_str());
  return ShapeOf(buffer);
}

void RequireShape(const Buffer& buffer, const char* name, const Shape& shape) {
  if (ShapeOf(buffer) == shape) return;
  std::string sizes;
  for (Index size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  Require(false, name, ("have shape (" + sizes + ")").c_str());
}

float* Floats(const Buffer& buffer, const char* name, const Shape& shape) {
  RequireShape(buffer, name, shape);
  Require(buffer.element_type() == ffi::F32, name, "be float32");
  return static_cast<float*>(buffer.untyped_data());
}

float* Zeros(const Buffer& buffer, const char* name, const Shape& shape) {
  float* data = Floats(buffer, name, shape);
  std::fill_n(data, buffer.element_count(), 0.0f);
  return data;
}

const int32_t* Ints(const Buffer& buffer, const char* name, const Shape& shape) {
  RequireShape(buffer, name, shape);
  Require(buffer.element_type() == ffi::S32, name, "be int32");
  return static_cast<const int32_t*>(buffer.untyped_data());
}

Input Numbers(const Buffer& buffer, const char* name, const Shape& shape) {
  RequireShape(buffer, name, shape);
  const char* data = static_cast<const char*>(buffer.untyped_data());
  if (buffer.element_type() == ffi::BF16) return {data, Format::kBfloat16};
  if (buffer.element_type() == ffi::F16) return {data, Format::kFloat16};
  Require(buffer.element_type() == ffi::F32, name, "be float32, bfloat16 or float16");
  return {data, Format::kFloat32};
}

Results ForOutput(const Shape& shape, Result out, Result peak, Result total) {
  const Shape rows(shape.begin(), shape.end() - 1);
  return {Floats(*out, "out", shape), Floats(*peak, "peak", rows), Floats(*total, "total", rows)};
}

// An empty vector stands for an absent bias, mask, array of ids or dbias.
bool Present(const Buffer& buffer) { return ShapeOf(buffer) != Shape{0}; }

Steps Broadcast(const Buffer& buffer, const char* name, const Shape& scores) {
  const Shape shape = ShapeOf(buffer, name, 4);
  Index steps[4], step = 1;
  for (int d = 3; d >= 0; step *= shape[d--]) {
    Require(shape[d] == 1 || shape[d] == scores[d], name, "broadcast to the shape of the scores");
    steps[d] = shape[d] == 1 ? 0 : step;
  }
  return {steps[0], steps[1], steps[2], steps[3]};
}

Attention Describe(Buffer query, Buffer key, Buffer value, Buffer bias, Buffer mask, Buffer band,
                   Buffer query_ids, Buffer key_ids, float scale, float soft_cap) {
  const Shape q = ShapeOf(query, "query", 4), k = ShapeOf(key, "key", 4);
  const Index value_features = ShapeOf(value, "value", 4)[3];
  Require(query.element_count() && key.element_count() && value_features, "query, key and value",
          "not be empty");
  Require(q[2] % k[2] == 0, "query", "have a multiple of key's heads");
  Attention a{q[0], q[1], k[1], k[2], q[2] / k[2], q[3], value_features, scale, soft_cap};
  a.query = Numbers(query, "query", q);
  a.key = Numbers(key, "key", {q[0], k[1], k[2], q[3]});
  a.value = Numbers(value, "value", {k[0], k[1], k[2], value_features});
  a.bands = reinterpret_cast<const Band*>(Ints(band, "band", {q[0], 4}));
  const Shape scores{q[0], q[2], q[1], k[1]};
  if (Present(bias)) {
    a.bias_steps = Broadcast(bias, "bias", scores);
    a.bias = Numbers(bias, "bias", ShapeOf(bias));
  }
  if (Present(mask)) {
    a.mask_steps = Broadcast(mask, "mask", scores);
    Require(mask.element_type() == ffi::PRED, "mask", "be bool");
    a.mask = static_cast<const uint8_t*>(mask.untyped_data());
  }
  if (Present(query_ids)) a.query_ids = Ints(query_ids, "query_ids", {q[0], q[1]});
  if (Present(key_ids) || a.query_ids) {
    a.key_ids = Ints(key_ids, "key_ids", {q[0], k[1]});
    Require(a.query_ids, "query_ids", "come with key_ids");
    a.segments = FindSegments(a.query_ids, a.key_ids, q[0], q[1], k[1]);
  }
  return a;
}

Shape OutShape(const Attention& a) {
  return {a.batch, a.queries, a.key_heads * a.group, a.value_features};
}

// Runs `kernel(workers)`, and lets no exception reach XLA.
template <typename Kernel>
ffi::Error Guarded(ffi::ThreadPool& pool, Kernel kernel) {
  try {
    kernel(Workers{std::max<Index>(pool.num_threads(), 1),
                   [&](std::function<void()> work) { pool.Schedule(std::move(work)); }});
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "no memory for attention's tiles");
  }
}

ffi::Error RunForward(ffi::ThreadPool pool, Buffer query, Buffer key, Buffer value, Buffer bias,
                      Buffer mask, Buffer band, Buffer query_ids, Buffer key_ids, Result out,
                      Result peak, Result total, float scale, float soft_cap) {
  return Guarded(pool, [&](const Workers& workers) {
    const Attention a =
        Describe(query, key, value, bias, mask, band, query_ids, key_ids, scale, soft_cap);
    Forward(a, workers, ForOutput(OutShape(a), out, peak, total));
  });
}

ffi::Error RunBackward(ffi::ThreadPool pool, Buffer query, Buffer key, Buffer value, Buffer bias,
                       Buffer mask, Buffer band, Buffer query_ids, Buffer key_ids, Buffer lse,
                       Buffer delta, Buffer dout, Result dquery, Result dkey, Result dvalue,
                       Result dbias, float scale, float soft_cap) {
  return Guarded(pool, [&](const Workers& workers) {
    const Attention a =
        Describe(query, key, value, bias, mask, band, query_ids, key_ids, scale, soft_cap);
    const Shape rows{a.batch, a.queries, a.key_heads * a.group};
    Backward(a, workers,
             {Floats(lse, "lse", rows), Floats(delta, "delta", rows),
              Numbers(dout, "dout", OutShape(a)), Zeros(*dquery, "dquery", ShapeOf(query)),
              Zeros(*dkey, "dkey", ShapeOf(key)), Zeros(*dvalue, "dvalue", ShapeOf(value)),
              Present(*dbias) ? Zeros(*dbias, "dbias", ShapeOf(bias)) : nullptr});
  });
}

ffi::Error RunPaged(ffi::ThreadPool pool, Buffer query, Buffer key, Buffer value, Buffer lengths,
                    Buffer page_indices, Buffer head_indices, Result out, Result peak, Result total,
                    float scale, float soft_cap) {
  return Guarded(pool, [&](const Workers& workers) {
    const Shape q = ShapeOf(query, "q", 3), k = ShapeOf(key, "k_pages", 4);
    const Index width = ShapeOf(page_indices, "page_indices", 2)[1];
    const Index runs = ShapeOf(head_indices, "head_indices", 1)[0];
    Require(query.element_count() && key.element_count(), "q and k_pages", "not be empty");
    Require(runs && q[1] % runs == 0, "q", "have the same number of heads for each head index");
    Decode({q[0], runs, q[1] / runs, q[2], k[0], k[1], k[2], width, scale, soft_cap,
            Numbers(query, "q", q), Numbers(key, "k_pages", {k[0], k[1], k[2], q[2]}),
            Numbers(value, "v_pages", k), Ints(lengths, "lengths", {q[0]}),
            Ints(page_indices, "page_indices", {q[0], width}),
            Ints(head_indices, "head_indices", {runs})},
           workers, ForOutput(q, out, peak, total));
  });
}

// A binding of the thread pool, that many operands and results, the scale and the soft cap.
template <int Operands, int Outputs, typename Binding>
auto Bind(Binding binding) {
  if constexpr (Operands > 0) {
    return Bind<Operands - 1, Outputs>(std::move(binding).template Arg<Buffer>());
  } else if constexpr (Outputs > 0) {
    return Bind<0, Outputs - 1>(std::move(binding).template Ret<Buffer>());
  } else {
    return std::move(binding).template Attr<float>("scale").template Attr<float>("soft_cap");
  }
}

template <int Operands, int Outputs>
auto Bind() {
  return Bind<Operands, Outputs>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>());
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(shardwise_attention_forward, RunForward, (Bind<8, 3>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(shardwise_attention_backward, RunBackward, (Bind<11, 4>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(shardwise_paged_attention, RunPaged, (Bind<6, 3>()));
#pragma GCC visibility pop

}  // namespace shardwise

// FFI handlers as a user writes them, which between them use every kind of attribute and most of the API.

#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;

// Writes each attribute, and then the operand's dimensions and its elements in the order of memory.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Describe,
    [](F32 x, ffi::Result<F32> out, float scale, bool flag, uint8_t small, std::string_view text,
       ffi::Span<const int32_t> list, ffi::Dictionary nested) {
      float* at = out->typed_data();
      for (float value : {scale, float(flag), float(small), float(text.size()), float(text[1])}) *at++ = value;
      for (int32_t value : list) *at++ = value;
      *at++ = *nested.get<double>("inner");
      for (int64_t size : x.dimensions()) *at++ = size;
      for (size_t n = 0; n < x.element_count(); ++n) *at++ = x.typed_data()[n];
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind().Arg<F32>().Ret<F32>().Attr<float>("scale").Attr<bool>("flag").Attr<uint8_t>("small")
        .Attr<std::string_view>("text").Attr<ffi::Span<const int32_t>>("list").Attr<ffi::Dictionary>("nested"));

// Doubles its operand in place on another thread, and fails if an element is negative.
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    DoubleLater,
    [](ffi::ThreadPool pool, F32 x, ffi::Result<F32> out) {
      ffi::Promise promise;
      ffi::Future future(promise);
      pool.Schedule([promise, data = out->typed_data(), size = x.element_count(), same = x.typed_data()]() mutable {
        if (data != same) return promise.SetError(ffi::Error::Internal("the result does not alias the operand"));
        for (size_t n = 0; n < size; ++n) {
          if (data[n] < 0) return promise.SetError(ffi::Error::InvalidArgument("an element is negative"));
          data[n] *= 2;
        }
        promise.SetAvailable();
      });
      return future;
    },
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<F32>().Ret<F32>());

// Counts its calls, in state that starts from an attribute.
struct Counter {
  static ffi::TypeId id;
  float count;
};
ffi::TypeId Counter::id = {};
extern "C" {
void* CounterId = &Counter::id;
auto CounterInfo = ffi::MakeTypeInfo<Counter>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    StartCounting,
    [](float start) -> ffi::ErrorOr<std::unique_ptr<Counter>> { return std::make_unique<Counter>(Counter{start}); },
    ffi::Ffi::BindInstantiate().Attr<float>("start"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Count,
    [](Counter* counter, float, ffi::Result<F32> out) {
      *out->typed_data() = ++counter->count;
      return ffi::Error::Success();
    },
    ffi::Ffi::Bind().Ctx<ffi::State<Counter>>().Attr<float>("start").Ret<F32>());

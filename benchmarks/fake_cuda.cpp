// Preloaded into a process, it lets PyTorch index and differentiate fake CUDA tensors with no GPU.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <optional>

using namespace c10;

struct Guard : impl::DeviceGuardImplInterface {
  static Device device() { return Device(DeviceType::CUDA, 0); }
  static Stream stream() { return Stream(Stream::DEFAULT, device()); }
  DeviceType type() const override { return DeviceType::CUDA; }
  Device exchangeDevice(Device) const override { return device(); }
  Device getDevice() const override { return device(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return stream(); }
  Stream getDefaultStream(Device) const override { return stream(); }
  Stream exchangeStream(Stream) const noexcept override { return stream(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};
static impl::DeviceGuardImplRegistrar registered(DeviceType::CUDA, new Guard());

struct Hooks : at::CUDAHooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

namespace at::detail {
const CUDAHooksInterface& getCUDAHooks() {
  static Hooks hooks;
  return hooks;
}
}  // namespace at::detail

namespace at::accelerator {
// Imports must still find no accelerator, so the variable is set after them.
std::optional<DeviceType> getAccelerator(bool checked) {
  if (checked || std::getenv("ACT_FAKE_CUDA")) return DeviceType::CUDA;
  return std::nullopt;
}
}  // namespace at::accelerator

"""A stand-in for libnvidia-ml, under the real pynvml. Once it is installed no real card can be reached."""

import ctypes

import pynvml

OURS, OTHER = "GPU-0a1b2c3d-0000-4000-8000-000000000001", "GPU-0a1b2c3d-0000-4000-8000-000000000002"


class Driver:
    """Two cards, in milliwatts. It has only the C functions that the hook should need."""

    def __init__(self, patch, limit=700_000, on_set=lambda limit: None):
        self.limits = {OTHER: 700_000, OURS: limit}
        self.lowest, self.default, self.highest = 200_000, 700_000, 900_000
        self.users, self.refusal, self.on_set = 0, None, on_set
        patch(pynvml, "nvmlLib", self)
        patch(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def nvmlInitWithFlags(self, flags):
        self.users += 1
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        assert self.users
        self.users -= 1
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, out):
        assert self.users
        if (name := uuid.value.decode()) not in self.limits:
            return pynvml.NVML_ERROR_NOT_FOUND
        ctypes.cast(out, ctypes.POINTER(ctypes.c_size_t))[0] = 1 + list(self.limits).index(name)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetPowerManagementLimit(self, handle, out):
        out._obj.value = self.limits[self._card(handle)]
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetPowerManagementDefaultLimit(self, handle, out):
        self._card(handle)
        out._obj.value = self.default
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetPowerManagementLimitConstraints(self, handle, lowest, highest):
        self._card(handle)
        lowest._obj.value, highest._obj.value = self.lowest, self.highest
        return pynvml.NVML_SUCCESS

    def nvmlDeviceSetPowerManagementLimit(self, handle, limit):
        card = self._card(handle)
        assert self.lowest <= limit.value <= self.highest
        if self.refusal:
            return self.refusal
        self.limits[card] = limit.value
        self.on_set(limit.value)
        return pynvml.NVML_SUCCESS

    def _card(self, handle):
        assert self.users
        return list(self.limits)[ctypes.cast(handle, ctypes.c_void_p).value - 1]

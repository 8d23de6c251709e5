import pytest

from forelens.model.device import retry_smaller


def failing_above_8(message):
    def work(size):
        if size > 8:
            raise RuntimeError(message)
        return size

    return work


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: can't allocate memory",
        "MPS backend out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_devices_way_of_running_out_shrinks_the_work(message):
    assert retry_smaller(failing_above_8(message), 40) == 5


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        retry_smaller(failing_above_8("shapes cannot be multiplied"), 40)

"""What the steps of all collectives share: finding the program, and staging the arrays.

A step is one run of a program. Counts, lengths and strides are data, so none of them needs Python.
That is called for a program that is not yet cached, and for an array of another library.
"""

import ctypes

from hpccoll.native import layout, post_layout
from hpccoll.native.gpu_layout import GpuState
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    call,
    call_for_int,
    compiled,
    copy,
    inlined,
)
from hpccoll.native.layout import Program
from hpccoll.native.post_layout import (
    NO_ROOT,
    Form,
    PostedKind,
    PostedRequest,
    Stage,
    Step,
)
from hpccoll.native.references import (
    apply,
    call_with_tuple,
    drop,
    has_succeeded,
    hold,
    new_tuple,
    set_list_item,
    set_tuple_item,
)
from hpccoll.native.spans import DONE, EVEN, WAITING, engine_at, program_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    RUNNING,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    find_cached_program,
    list_item,
    new_long,
)
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
    UNSUITED,
    are_alike,
    array_of,
    dtype_of,
    is_dense,
    is_object,
    may_overlap,
    move_pieces,
    note_write,
    post_at,
    staging_for,
    status_for,
)

DESCRIBE, BEGIN, END = Stage.DESCRIBE.value, Stage.BEGIN.value, Stage.END.value
ELEMENTS, ON_ARRAYS = Form.ELEMENTS.value, Step.ON_ARRAYS.value
PROGRAM_BYTES = ctypes.sizeof(Program)
GPU_ACQUIRE, GPU_RESTORE = layout.Opcode.GPU_ACQUIRE.value, layout.Opcode.GPU_RESTORE.value
PER_THREAD_STREAM = 2  # it names another stream in the thread that may end an exchange

collective_at = accessor(PostedKind)
gpu_at = accessor(GpuState)
request_at = accessor(PostedRequest)
few_bits = compiled(post_layout.few_bits)


@compiled
def find(request: PostedRequest, key: int, op: int, algorithm: int, dtype: int, n: int) -> bool:
    entry = entry_at(request.entry)
    request.cached = find_cached_program(entry, key, op, request.root, algorithm, dtype, n)
    if request.cached == 0:
        return False
    owner = cached_program_at(request.cached).owner
    if list_item(request.held, 0) != owner:  # a later post may clear the cache
        set_list_item(request.held, 0, hold(owner))
    return True


@compiled
def plan(request: PostedRequest, key: int, op: int, algorithm: int, dtype: int, n: int) -> int:
    none = entry_at(request.entry).none
    operands = new_tuple(6)
    for index, operand in enumerate((key, op, algorithm, dtype)):
        set_tuple_item(operands, index, hold(operand))
    set_tuple_item(operands, 4, hold(none) if request.root == NO_ROOT else new_long(request.root))
    set_tuple_item(operands, 5, new_long(n))
    is_cached = call_with_tuple(request.objects.plan, operands)
    drop(operands)
    if not has_succeeded(is_cached):
        return HAS_RAISED
    return DONE if is_cached == request.objects.true else DECLINED


@inlined
def look_up(request: PostedRequest, key: int, op: int, algorithm: int, dtype: int, n: int) -> int:
    """Find the program for `n` elements. On a miss, Python checks the arguments and plans it."""
    while not find(request, key, op, algorithm, dtype, n):  # another thread may clear the cache
        status = plan(request, key, op, algorithm, dtype, n)
        if status != DONE:
            return status
    is_left_to_python = cached_program_at(request.cached).is_for_jobs and not request.is_for_job
    return DECLINED if is_left_to_python else DONE


@compiled
def prepare(request: PostedRequest, elements: int) -> int:
    """Find the program for the call's data, and then read `out` if this rank needs it."""
    given, is_on_gpu = request.given, request.is_on_gpu
    key = collective_at(request.collective).on_gpu if is_on_gpu else given.collective
    status = look_up(request, key, given.op, given.algorithm, request.dtype, elements)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    request.itemsize = cached.units_per_element * program_at(cached.program).itemsize
    if cached.has_output and request.out == 0 and request.given.out != entry_at(request.entry).none:
        out = array_of(request, request.given.out, request.objects.out_name)
        if not is_object(out):
            return status_for(out)
        if request.is_on_gpu != is_on_gpu:
            return DECLINED
        request.out = out
    return DONE


@compiled
def set_step(request: PostedRequest, step: int, program: int, units: int) -> int:
    request.step, request.program, request.units = step, program, units
    request.nbytes = units * program_at(program).itemsize
    request.has_begun = False
    return WAITING


@compiled
def header_with(request: PostedRequest, detail: int) -> Program:
    copy(address_of(request.header), cached_program_at(request.cached).program, PROGRAM_BYTES)
    detail ^= request.detail
    request.header.signature ^= few_bits(detail)
    request.header.detail ^= detail
    return request.header


@compiled
def suits_gpu(request: PostedRequest) -> bool:
    """The packer cannot reach a GPU's memory. Decline now: after an exchange, it is too late."""
    x = array_at(request.x)
    if request.out != 0 and request.out != request.x:
        out = array_at(request.out)
        is_in_place = collective_at(request.collective).form == ELEMENTS and are_alike(x, out)
        if not is_dense(out) or (may_overlap(x, out, request.itemsize) and not is_in_place):
            return False
    is_anywhere = request.stream != PER_THREAD_STREAM or request.step == ON_ARRAYS
    return is_dense(x) and request.split_axis == request.concat_axis == 0 and is_anywhere


@compiled
def follow_caller(request: PostedRequest) -> int:
    """Note what is queued on the caller's stream, which a new result's memory may be in use by."""
    cached, gpu_call = cached_program_at(request.cached), request.gpu_call
    request.step = ON_ARRAYS
    if not suits_gpu(request):
        return DECLINED
    gpu_call.input_bytes = gpu_call.output_bytes = 0
    if cached.has_input:
        gpu_call.input_bytes = element_count(array_at(request.x)) * request.itemsize
    if cached.has_output:
        gpu_call.output_bytes = element_count(array_at(request.out)) * request.itemsize
    if request.is_for_job:  # which has waited for the caller
        return DONE
    if gpu_call.ready == 0:
        made = apply(request.objects.new_event, new_long(address_of(request)))
        if not has_succeeded(made):
            return HAS_RAISED
    engine = entry_at(request.entry).engine
    gpu = gpu_at(engine_at(engine).gpu)
    acquired = call(gpu.execute, engine, GPU_ACQUIRE, 0)
    code = call_for_int(gpu.driver.cuEventRecord, gpu_call.ready, request.stream)
    call(gpu.execute, engine, GPU_RESTORE, acquired)
    return DECLINED if code else DONE


@compiled
def stage(request: PostedRequest, program: int, units: int) -> int:
    """Choose where the program reads and writes. Nothing is packed before the request's turn."""
    post, cached = post_at(request.post), cached_program_at(request.cached)
    request.source = request.target = 0
    if cached.has_input:
        x = array_at(request.x)
        request.source = x.data
        request.is_source_staged |= not is_dense(x)
        if request.is_source_staged:
            nbytes = request.boxes_bytes or element_count(x) * request.itemsize
            request.source = staging_for(request, nbytes, post.source_staging)
    if cached.has_output:
        out = array_at(request.out)
        request.target = out.data
        request.is_target_staged = request.concat_axis > 0 or not is_dense(out)
        if request.is_target_staged:
            if request.is_source_staged and program_at(program).cutting == EVEN:
                request.target = request.source
            else:
                nbytes = request.boxes_bytes or element_count(out) * request.itemsize
                request.target = staging_for(request, nbytes, post.target_staging)
        if note_write(request, request.result, request.out) != DONE:
            return HAS_RAISED
    if UNSUITED in (request.source, request.target):
        return DECLINED
    status = follow_caller(request) if request.is_on_gpu else DONE
    return set_step(request, ON_ARRAYS, program, units) if status == DONE else status


@compiled
def read_x(request: PostedRequest) -> int:
    x = array_of(request, request.given.x, request.objects.x_name)
    if not is_object(x):
        return status_for(x)
    request.x, request.dtype = x, dtype_of(request, array_at(x))
    return DONE


@compiled
def begin_program(request: PostedRequest) -> None:
    engine = engine_at(entry_at(request.entry).engine)
    engine.state = RUNNING  # while the GIL keeps others out
    if request.is_on_gpu:
        gpu_at(engine.gpu).call = address_of(request.gpu_call)


@compiled
def begin_on_arrays(request: PostedRequest) -> None:
    begin_program(request)
    if request.is_source_staged and cached_program_at(request.cached).has_input:
        x = array_at(request.x)
        move_pieces(request, x, request.split_axis, request.sent, request.source, True)


@compiled
def end_on_arrays(request: PostedRequest) -> None:
    if request.is_target_staged:
        out = array_at(request.out)
        move_pieces(request, out, request.concat_axis, request.received, request.target, False)

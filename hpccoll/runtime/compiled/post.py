"""`post`: the CPython builtin behind every call.

A call is described in a request, which joins the queue and is polled: until it ends if the call
blocks, and otherwise once. Requests that outlast a wait's time slice are handed over to the
scheduler, which keeps the deadlines, and from then on resumes them here.
A call that is declined comes back as a job's request, once Python has made it acceptable.

The steps of each form of call are compiled apart, when a program first makes such a call.
"""

from hpccoll.native import post_layout
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    c_function,
    call,
    compiled,
    inlined,
    load,
    sched_yield,
    store,
    two_stack_words,
)
from hpccoll.native.layout import (
    ONE_TRY,
    ONLY_SPIN,
    RESUME,
    TIME_SLICE_NANOSECONDS,
    WORD_BYTES,
    Entry,
)
from hpccoll.native.message_layout import LAST_TAG, Neighbourhood
from hpccoll.native.post_layout import (
    HEADS_PER_TURN,
    MOST_PER_CALL,
    MOST_POSTED,
    NO_ROOT,
    Action,
    Form,
    Post,
    PostArguments,
    PostedRequest,
)
from hpccoll.native.references import (
    NO_KEYWORDS,
    RAISED,
    apply,
    apply_to_pair,
    call_with_many,
    drop,
    has_succeeded,
    hold,
    new_list,
    new_tuple,
    set_tuple_item,
)
from hpccoll.native.spans import DONE, WAITING, engine_at
from hpccoll.runtime.compiled.collectives import BEGIN, DESCRIBE, END, collective_at, request_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    IDLE,
    LONG_CALL_BYTES,
    array_at,
    can_enter,
    entry_at,
    leave_python,
    long_as_address,
    long_as_long,
    new_long,
    process_at,
    return_to_python,
    time_slice_of,
)
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
    bounds_of,
    check_place,
    integer_of,
    kept,
    post_at,
    tuple_of,
)
from hpccoll.runtime.compiled.request_queue import (
    IN_POST,
    MESSAGES,
    NOTHING,
    choose_heads,
    dequeue,
    dequeue_all,
    dict_size,
    enqueue,
    fill_in,
    posted_request_of,
    release,
    set_posted_request,
    set_slot,
    take_spare,
)
from hpccoll.transport.compiled_messages import TO_RECEIVE, TO_SEND, context_at
from hpccoll.transport.mpi.compiled_link import deadline_after, should_go_on

NEIGHBOURS = Form.NEIGHBOURS.value
SCATTER, TRANSPOSE = Form.SCATTER.value, Form.TRANSPOSE.value
POST, WAIT, HAND_OVER = Action.POST.value, Action.WAIT.value, Action.HAND_OVER.value
DESCRIBE_FOR_JOB = Action.DESCRIBE.value
COUNTS = list(PostArguments.__annotations__).index("counts")

arguments_at = accessor(PostArguments)
binding_at = accessor(post_layout.Binding)
message_arguments_at = accessor(post_layout.MessageArguments)
neighbourhood_at = accessor(Neighbourhood)
add_to_set = c_function("PySet_Add")
discard_from_set = c_function("PySet_Discard")
fetch_error = c_function("PyErr_Fetch")
new_object = c_function("PyType_GenericAlloc")
normalise_error = c_function("PyErr_NormalizeException")
restore_error = c_function("PyErr_Restore")
this_thread = c_function("PyThread_get_thread_ident")


@compiled
def take_stage(request: PostedRequest, stage: int) -> int:
    return call(collective_at(request.collective).take_stage, address_of(request), stage)


@compiled
def update_listing(post: Post) -> None:
    """The scheduler and other groups' waits must know of requests that nobody is polling."""
    entry = entry_at(post.entry)
    if entry.is_listed != (entry.posted_count > 0):
        entry.is_listed = not entry.is_listed
        groups = process_at(entry.process).posting_groups
        if entry.is_listed:
            add_to_set(groups, post.objects.queues)
        else:
            discard_from_set(groups, post.objects.queues)


@compiled
def stop_polling(post: Post) -> None:
    update_listing(post)
    entry_at(post.entry).polling_thread = 0


@compiled
def finish(post: Post, request: PostedRequest) -> None:
    """Take it out of the queue, if it is there, and deliver its result, if it has one."""
    objects, work = post.objects, request.work
    if work == IN_POST and request.result != 0:
        post.result = hold(request.result)
    elif request.result != 0:
        set_slot(work, objects.result_slot, request.result)
    if request.is_posted:
        dequeue(post, request)
        if work != IN_POST and request.partner == NOTHING:
            set_slot(work, objects.is_posted_slot, objects.false)
    release(post, address_of(request))


@compiled
def poll(request: PostedRequest, time_slice: int) -> int:
    """Work on its step. This needs no GIL."""
    entry, form = entry_at(request.entry), collective_at(request.collective).form
    if form == MESSAGES:
        advance = context_at(request.transfer.context).advance
        return call(advance, address_of(request.transfer), time_slice)
    if form == NEIGHBOURS:
        return call(neighbourhood_at(request.program).advance, request.program, time_slice)
    program, request.program = request.program, RESUME
    return call(
        entry.run, entry.engine, program, request.source, request.target, request.units, time_slice
    )


@inlined
def poll_all(entry: Entry, requests: int, count: int, time_slice: int) -> bool:
    """Return whether the step of any has ended or failed within `time_slice`."""
    if count == 1:
        request = request_at(load(requests, 0))
        request.status = poll(request, time_slice)
        return request.status != WAITING
    engine, deadline = engine_at(entry.engine), deadline_after(time_slice)
    fruitless = last_progress = 0
    while True:
        has_stopped, progress = False, engine.progress
        for index in range(count):
            request = request_at(load(requests, index))
            request.status = poll(request, ONE_TRY)
            has_stopped |= request.status != WAITING
            progress += request.transfer.progress
        fruitless = fruitless + 1 if progress == last_progress else 0
        last_progress = progress
        if has_stopped or not should_go_on(engine, fruitless, deadline):
            return has_stopped


@compiled
def end_steps(post: Post, requests: int, count: int) -> int:
    """Return DONE, or the status of a request that only Python can go on with."""
    outcome = DONE
    for index in range(count):
        request = request_at(load(requests, index))
        if entry_at(post.entry).is_broken:
            request.status = DECLINED
        elif request.status == DONE:
            request.status = take_stage(request, END)
        if request.status == HAS_RAISED:
            return HAS_RAISED
        if request.status == DONE:
            finish(post, request)
        elif request.status != WAITING:
            outcome = request.status
    return outcome


@inlined
def advance(post: Post, requests: int, count: int, time_slice: int) -> int:
    """Take requests that are first in their queues on. Return DONE if any has ended a step."""
    entry, nbytes = entry_at(post.entry), 0
    for index in range(count):
        request = request_at(load(requests, index))
        nbytes += request.nbytes
        if not request.has_begun:
            take_stage(request, BEGIN)
        request.has_begun = True

    is_short, is_wait = nbytes < LONG_CALL_BYTES, time_slice != ONE_TRY
    has_stopped = is_short and poll_all(entry, requests, count, ONLY_SPIN if is_wait else ONE_TRY)
    if not has_stopped and (is_wait or not is_short):
        thread = leave_python(process_at(entry.process))
        has_stopped = poll_all(entry, requests, count, time_slice)
        return_to_python(process_at(entry.process), thread)

    return end_steps(post, requests, count) if has_stopped else WAITING


@compiled
def check_resumable(request: PostedRequest) -> int:
    if request.status != WAITING:
        return DECLINED
    if request.work == IN_POST:
        return DONE
    status = check_place(request, request.given.x, request.x)
    return check_place(request, request.given.out, request.out) if status == DONE else status


@inlined
def take_turn(post: Post, work: int, with_others: bool, time_slice: int) -> int:
    """Advance the queues that `work` waits in, and perhaps some others."""
    entry = entry_at(post.entry)
    if entry.schedulers_inside > 0 or entry.is_broken:
        return DECLINED
    count = choose_heads(post, request_at(posted_request_of(post, work)), with_others)
    for index in range(count):
        status = check_resumable(request_at(load(post.polled, index)))
        if status != DONE:
            return status
    return advance(post, post.polled, count, time_slice) if count else DECLINED


@compiled
def take_turns(post: Post, work: int, time_slice: int) -> int:
    """Like `take_turn`, among more queues than one turn can poll. Any may hold a peer up."""
    entry, deadline = entry_at(post.entry), deadline_after(time_slice)
    engine, process = engine_at(entry.engine), process_at(entry.process)
    status, has_time = take_turn(post, work, False, ONE_TRY), True
    while status == WAITING and has_time:
        status = take_turn(post, work, True, ONE_TRY)
        if status == WAITING:
            thread = leave_python(process)
            has_time = should_go_on(engine, engine.spins + 1, deadline)  # a turn outlasts a spin
            return_to_python(process, thread)
    return status


@inlined
def work_on(post: Post, work: int, time_slice: int) -> int:
    """Poll until the requests of `work` have ended, or nothing has for `time_slice`.

    A post that will not wait polls only the queues that it has joined.
    """
    status, with_others = DONE, work != IN_POST or time_slice != ONE_TRY
    while status == DONE and posted_request_of(post, work) != NOTHING:
        if with_others and post.head_count > HEADS_PER_TURN:
            status = take_turns(post, work, time_slice)
        else:
            status = take_turn(post, work, with_others, time_slice)
    return status


@compiled
def describe_collective(request: PostedRequest) -> int:
    root, none = request.given.root, entry_at(request.entry).none
    request.split_axis = request.concat_axis = 0
    request.dtype = request.objects.byte
    request.root = NO_ROOT if root == none else integer_of(request, root)
    return DECLINED if request.root < 0 and root != none else take_stage(request, DESCRIBE)


@compiled
def describe_message(request: PostedRequest, phase: int) -> int:
    request.transfer.phase = phase
    return take_stage(request, DESCRIBE)


@compiled
def describe_messages(post: Post, collective: int, arguments: int, count: int) -> int:
    given, none = message_arguments_at(arguments), entry_at(post.entry).none
    if given.dest == none and given.source == none:
        is_int = array_at(given.tag).type == entry_at(post.entry).long
        is_valid = is_int and 0 <= long_as_long(given.tag, two_stack_words()) <= LAST_TAG
        post.result = hold(given.out) if is_valid else 0
        return WAITING if is_valid else DECLINED
    send = receive = NOTHING
    status = WAITING
    if given.source != none:
        receive = take_spare(post, collective, arguments, count)
        status = describe_message(request_at(receive), TO_RECEIVE) if receive else HAS_RAISED
    if given.dest != none and status == WAITING:
        send = take_spare(post, collective, arguments, count)
        status = describe_message(request_at(send), TO_SEND) if send else HAS_RAISED
    if status == WAITING and send and receive and request_at(receive).out != 0:
        start, stop = bounds_of(array_at(request_at(send).x), request_at(send).itemsize)
        low, high = bounds_of(array_at(request_at(receive).out), request_at(receive).itemsize)
        status = DECLINED if start < high and low < stop else WAITING
    if status == WAITING and not receive:
        request_at(send).result = given.out
    for address in (send, receive):
        enqueue_or_release(post, address, status)
    return status


@inlined
def enqueue_or_release(post: Post, address: int, status: int) -> None:
    if address != NOTHING and status == WAITING:
        enqueue(post, request_at(address))
    else:
        release(post, address)


@compiled
def has_steps(post: Post, collective: int) -> bool:
    kind = collective_at(collective)
    return kind.take_stage != 0 or has_succeeded(apply(post.objects.load_steps, hold(kind.name)))


@compiled
def describe(post: Post, collective: int, arguments: int, count: int) -> int:
    """Put the call's requests in the queue and return WAITING, or leave no trace of them."""
    if not has_steps(post, collective):
        return HAS_RAISED
    if collective_at(collective).form == MESSAGES:
        return describe_messages(post, collective, arguments, count)
    address = take_spare(post, collective, arguments, count)
    status = describe_collective(request_at(address)) if address else HAS_RAISED
    enqueue_or_release(post, address, status)
    return status


@compiled
def new_work(post: Post) -> int:
    objects, none = post.objects, entry_at(post.entry).none
    work = new_object(objects.work_type, 0)
    store(work, objects.queues_slot, hold(objects.queues))
    store(work, objects.requests_slot, hold(objects.no_requests))
    store(work, objects.is_posted_slot, hold(objects.false))
    store(work, objects.request_slot, hold(none))
    store(work, objects.on_gpu_slot, hold(none))
    store(work, objects.result_slot, post.result or hold(none))
    post.result = 0
    return work


@compiled
def keep_arguments(request: PostedRequest, work: int, count: int) -> None:
    """The request outlasts its post, after which the caller may drop them, or change the counts."""
    request.work, request.arguments = kept(request, hold(work)), kept(request, new_tuple(count))
    request.gpu_call.work = work
    for index in range(count):
        set_tuple_item(request.arguments, index, hold(load(address_of(request.given), index)))
    has_counts = count > COUNTS and request.given.counts != entry_at(request.entry).none
    if has_counts and collective_at(request.collective).form in (SCATTER, TRANSPOSE):
        set_tuple_item(request.arguments, COUNTS, tuple_of(request.sent, request.size))


@compiled
def report_error(function: int, operand: int) -> None:
    """Call `function` on the exception that is set and on `operand`, and leave it set."""
    kind, error, trace = two_stack_words(), two_stack_words(), two_stack_words()
    fetch_error(kind, error, trace)
    normalise_error(kind, error, trace)
    if has_succeeded(apply_to_pair(function, hold(load(error, 0)), hold(operand))):
        restore_error(load(kind, 0), load(error, 0), load(trace, 0))


@compiled
def leave_posted(post: Post, count: int) -> int:
    """Return the `Work` of the requests that outlast their post."""
    work, first = new_work(post), post.in_post
    if first != NOTHING:
        keep_arguments(request_at(first), work, count)
        if request_at(first).partner != NOTHING:
            keep_arguments(request_at(request_at(first).partner), work, count)
        set_posted_request(post, work, first)
        set_slot(work, post.objects.is_posted_slot, post.objects.true)
    post.in_post = NOTHING
    entry_at(post.entry).visits += 1
    stop_polling(post)
    return work


@compiled
def leave_interrupted(post: Post, count: int) -> int:
    """CPython may clear an exception that is set while objects are made."""
    kind, error, trace = two_stack_words(), two_stack_words(), two_stack_words()
    fetch_error(kind, error, trace)
    drop(leave_posted(post, count))
    restore_error(load(kind, 0), load(error, 0), load(trace, 0))
    report_error(post.objects.on_interrupt, entry_at(post.entry).none)
    return RAISED


@compiled
def leave_unfinished(post: Post, is_async: bool, count: int) -> int:
    """Return the call's `Work`, or have the scheduler wait for its result."""
    entry, objects, work = entry_at(post.entry), post.objects, leave_posted(post, count)
    process = process_at(entry.process)
    is_attended = (process.has_progress_thread or process.is_exclusive) and not post.is_prompt
    if is_async and is_attended and entry.schedulers_inside == 0:
        return work
    entry.is_posting = not is_async  # a signal's handler must not slip a call in behind this one
    result = apply(objects.leave if is_async else objects.wait, hold(work))
    entry.is_posting = False
    if result == RAISED:
        report_error(objects.on_interrupt, work)
    drop(work)
    return result


@compiled
def can_post(post: Post) -> bool:
    entry = entry_at(post.entry)
    if not can_enter(entry) or entry.posted_count + MOST_PER_CALL > MOST_POSTED:
        return False
    if entry.is_waited_for and dict_size(post.objects.queue_table) > 0:
        return False  # Python says whether a handler or another thread may make this call
    is_in_queue = entry.is_queueing != 0 or entry.posted_count > 0
    return is_in_queue or engine_at(entry.engine).state == IDLE


@compiled
def find_collective(post: Post, name: int) -> int:
    for index in range(post.collective_count):
        if collective_at(post.collectives, index).name == name:
            return address_of(collective_at(post.collectives, index))
    return 0


@compiled
def post_call(post: Post, fallback: int, arguments: int, count: int) -> int:
    """post(*PostArguments) returns the call's result, or its `Work`."""
    entry, objects, given = entry_at(post.entry), post.objects, arguments_at(arguments)
    collective, is_async = find_collective(post, given.collective), given.async_op == objects.true
    status = DECLINED
    if collective != 0 and (is_async or given.async_op == objects.false) and can_post(post):
        entry.is_posting = True
        status = describe(post, collective, arguments, count)
        entry.is_posting = False
    if status == HAS_RAISED:
        report_error(objects.on_refusal, given.collective)
        return RAISED
    if status == DECLINED and fallback == 0:
        return hold(objects.declined)
    if status == DECLINED:
        return call_with_many(fallback, arguments, count, NO_KEYWORDS)

    entry.polling_thread = this_thread()
    status = work_on(post, IN_POST, ONE_TRY if is_async else time_slice_of(entry))
    if status == HAS_RAISED:
        return leave_interrupted(post, count)
    if post.in_post != NOTHING:
        return leave_unfinished(post, is_async, count)
    result = new_work(post) if is_async else post.result
    post.result = 0
    stop_polling(post)
    return result


@compiled
def wait_for(post: Post, work: int, blocks: bool) -> int:
    """wait(work, blocks) returns whether it has done all that the scheduler would."""
    entry = entry_at(post.entry)
    if not can_enter(entry):
        return hold(post.objects.false)
    entry.polling_thread = this_thread()
    entry.visits += 1
    status = work_on(post, work, time_slice_of(entry) if blocks else ONE_TRY)
    stop_polling(post)
    if status == HAS_RAISED:
        report_error(post.objects.on_interrupt, entry.none)
        return RAISED
    is_done = status == DONE and entry.schedulers_inside == 0
    is_alone = time_slice_of(entry) == TIME_SLICE_NANOSECONDS
    if status == WAITING and not blocks and is_alone:
        is_done = process_at(entry.process).has_progress_thread != 0  # which hands it over in time
        sched_yield()
    return hold(post.objects.true if is_done else post.objects.false)


@compiled
def hand_over(post: Post) -> int:
    """hand_over() empties the queue, unless it is being polled, and lists what was there."""
    addresses = dequeue_all(post) if entry_at(post.entry).polling_thread == 0 else new_list(0)
    update_listing(post)
    return addresses


@compiled
def resume(post: Post, address: int, time_slice: int) -> int:
    """resume(address, time_slice) works on a request that has been handed over."""
    requests, request = two_stack_words(), request_at(address)
    store(requests, 0, address)
    while request.status == WAITING:
        status = advance(post, requests, 1, time_slice)
        if status != DONE or request.status == DONE:
            return RAISED if status == HAS_RAISED else new_long(status)
    return new_long(request.status)


@compiled
def describe_for_job(post: Post, address: int, arguments: int, count: int) -> int:
    """describe(address, *PostArguments) readies a job's own request to be resumed."""
    request, collective = request_at(address), find_collective(post, load(arguments, 0))
    if not has_steps(post, collective):
        return RAISED
    fill_in(request, collective, arguments, count)
    request.status = describe_collective(request)
    return RAISED if request.status == HAS_RAISED else new_long(request.status)


def enter(bound_to: int, arguments: int, count: int) -> int:
    """The builtins share their machine code, which is slow to compile."""
    binding = binding_at(long_as_address(bound_to))
    post = post_at(binding.post)
    if binding.action == POST:
        return post_call(post, binding.fallback, arguments, count)
    if binding.action == WAIT:
        return wait_for(post, load(arguments, 0), load(arguments, 1) == post.objects.true)
    if binding.action == HAND_OVER:
        return hand_over(post)
    address = long_as_address(load(arguments, 0))
    if binding.action == DESCRIBE_FOR_JOB:
        return describe_for_job(post, address, arguments + WORD_BYTES, count - 1)
    return resume(post, address, long_as_address(load(arguments, 1)))

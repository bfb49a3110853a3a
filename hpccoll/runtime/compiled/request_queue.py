"""Where a group's requests are: spare, or posted and waiting for their turn.

Collectives form one queue, and each peer, tag and direction of messages another. Only the head of
a queue can advance. The heads are listed, and hashed by their queue's key, so that no operation
here costs more for the number of requests that are posted.
"""

from hpccoll.native.intrinsics import address_of, c_function, compiled, copy, load, store
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.post_layout import (
    COLLECTIVE_QUEUE,
    HEAD_BUCKETS,
    HEADS_PER_TURN,
    Form,
    Post,
    PostedRequest,
)
from hpccoll.native.references import RAISED, apply, drop, hold, new_list, set_list_item
from hpccoll.native.spans import WAITING
from hpccoll.runtime.compiled.collectives import collective_at, request_at
from hpccoll.runtime.compiled.entry import entry_at, list_size, long_as_address, new_long
from hpccoll.runtime.compiled.operands import dict_item

MESSAGES = Form.MESSAGES.value
IN_POST = 0  # in place of the `Work` of the requests that are being posted
NOTHING = 0  # in place of a request
NEXT_IN_BUCKET = PostedRequest.next_in_bucket.offset  # type: ignore[attr-defined]

dict_size = c_function("PyDict_Size")
set_list_slice = c_function("PyList_SetSlice")


@compiled
def take_spare(post: Post, collective: int, arguments: int, count: int) -> int:
    """Return a request that holds the call's arguments, or RAISED."""
    for_message = collective_at(collective).form == MESSAGES
    address = post.spare_messages if for_message else post.spare_collectives
    if address == NOTHING:
        kind = hold(post.objects.true if for_message else post.objects.false)
        made = apply(post.objects.new_request, kind)
        if made == RAISED:
            return RAISED
        address = long_as_address(made)
        drop(made)
    elif for_message:
        post.spare_messages = request_at(address).next
    else:
        post.spare_collectives = request_at(address).next
    fill_in(request_at(address), collective, arguments, count)
    return address


@compiled
def fill_in(request: PostedRequest, collective: int, arguments: int, count: int) -> None:
    copy(address_of(request.given), arguments, count * WORD_BYTES)
    request.collective, request.queue = collective, COLLECTIVE_QUEUE
    request.work, request.status, request.result = IN_POST, WAITING, entry_at(request.entry).none
    request.x = request.out = request.returns_counts = request.streams = request.boxes_bytes = 0
    request.takes_gpu = request.is_on_gpu = request.gpu_call.work = 0
    request.is_source_staged = request.is_target_staged = False


@compiled
def release(post: Post, address: int) -> None:
    if address == NOTHING:
        return
    request = request_at(address)
    if list_size(request.held) > 1:
        set_list_slice(request.held, 1, list_size(request.held), 0)
    if request.is_pooled and collective_at(request.collective).form == MESSAGES:
        request.next, post.spare_messages = post.spare_messages, address
    elif request.is_pooled:
        request.next, post.spare_collectives = post.spare_collectives, address


@compiled
def set_slot(work: int, slot: int, value: int) -> None:
    """Setting an attribute by its name would cost as much as the rest of the post."""
    previous = load(work, slot)
    store(work, slot, hold(value))
    drop(previous)


@compiled
def posted_request_of(post: Post, work: int) -> int:
    """Return one of the call's posted requests, or NOTHING. Any other is its partner."""
    if work == IN_POST:
        return post.in_post
    address = load(work, post.objects.request_slot)
    return NOTHING if address == entry_at(post.entry).none else long_as_address(address)


@compiled
def set_posted_request(post: Post, work: int, address: int) -> None:
    if work == IN_POST:
        post.in_post = address
        return
    boxed = hold(entry_at(post.entry).none) if address == NOTHING else new_long(address)
    set_slot(work, post.objects.request_slot, boxed)
    drop(boxed)


@compiled
def link_to_head(post: Post, queue: int) -> int:
    """Return the address of the word that points at the queue's head, or would if it had one."""
    link = post.head_buckets + queue % HEAD_BUCKETS * WORD_BYTES
    while load(link, 0) != NOTHING and request_at(load(link, 0)).queue != queue:
        link = load(link, 0) + NEXT_IN_BUCKET
    return link


@compiled
def list_head(post: Post, head: int, index: int) -> None:
    request_at(head).head_index = index
    store(post.heads, index, head)


@compiled
def enqueue(post: Post, request: PostedRequest) -> None:
    """Add a request of the call that is being posted."""
    address, link = address_of(request), link_to_head(post, request.queue)
    request.is_posted, request.next = True, NOTHING
    if load(link, 0) == NOTHING:
        request.next_in_bucket = NOTHING
        store(link, 0, address)
        list_head(post, address, post.head_count)
        post.head_count += 1
    else:
        request_at(request_at(load(link, 0)).last).next = address
    request_at(load(link, 0)).last = address
    entry_at(post.entry).posted_count += 1

    request.partner = post.in_post
    if post.in_post == NOTHING:
        post.in_post = address
    else:
        request_at(post.in_post).partner = address


@compiled
def dequeue(post: Post, head: PostedRequest) -> None:
    link = link_to_head(post, head.queue)
    if head.next == NOTHING:
        store(link, 0, head.next_in_bucket)
        post.head_count -= 1
        list_head(post, load(post.heads, post.head_count), head.head_index)
    else:
        successor = request_at(head.next)
        successor.next_in_bucket, successor.last = head.next_in_bucket, head.last
        store(link, 0, head.next)
        list_head(post, head.next, head.head_index)
    head.is_posted = False
    entry_at(post.entry).posted_count -= 1

    if head.partner != NOTHING:
        request_at(head.partner).partner = NOTHING
    set_posted_request(post, head.work, head.partner)


@compiled
def dequeue_all(post: Post) -> int:
    """Return a list of their addresses, in which each queue keeps its order."""
    addresses, count = new_list(entry_at(post.entry).posted_count), 0
    for index in range(post.head_count):
        address = load(post.heads, index)
        while address != NOTHING:
            set_list_item(addresses, count, new_long(address))
            address, count = request_at(address).next, count + 1
    while post.head_count > 0:
        dequeue(post, request_at(load(post.heads, 0)))
    return addresses


@compiled
def is_with_scheduler(post: Post, queue: int) -> bool:
    if dict_size(post.objects.queue_table) == 0:
        return False
    key = new_long(queue)
    has_requests = dict_item(post.objects.queue_table, key) != 0
    drop(key)
    return has_requests


@compiled
def choose(post: Post, head: int, count: int) -> int:
    """Add a head to the `count` that are to be polled, if it is new and may advance."""
    for index in range(count):
        if load(post.polled, index) == head:
            return count
    if head == NOTHING or is_with_scheduler(post, request_at(head).queue):
        return count
    store(post.polled, count, head)
    return count + 1


@compiled
def choose_heads(post: Post, own: PostedRequest, with_others: bool) -> int:
    """Fill `post.polled`, and return its length. The queues of one call's requests come first."""
    count = choose(post, load(link_to_head(post, own.queue), 0), 0)
    if own.partner != NOTHING:
        count = choose(post, load(link_to_head(post, request_at(own.partner).queue), 0), count)
    if not with_others or count == post.head_count:
        return count
    # Peers may need the collectives to go on, however many messages are unfinished.
    count = choose(post, load(link_to_head(post, COLLECTIVE_QUEUE), 0), count)
    for _ in range(min(post.head_count, HEADS_PER_TURN)):
        post.last_in_turn = post.last_in_turn + 1 if post.last_in_turn + 1 < post.head_count else 0
        count = choose(post, load(post.heads, post.last_in_turn), count)
    return count

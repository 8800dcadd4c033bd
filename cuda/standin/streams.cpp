// Streams and events. Work stays queued until the host waits for it, or for something that
// waits for it. So without its event wait, a kernel runs before the upload that it needs.
#include <cuda.h>

#include <deque>
#include <memory>

#include "standin.h"

using namespace standin;

namespace {

struct Work {
    std::function<void()> run;
    Timing timing;
    int card;
};

struct Queue {
    std::deque<Work> work;
    uint64_t done = 0;

    void run_until(uint64_t place) {
        for (; done < place || (!work.empty() && work.front().timing == EARLY); done++) {
            work_on(work.front().card);
            work.front().run();
            work.pop_front();
        }
    }
};

// Mark is a place in a queue, which it keeps alive.
struct Mark {
    std::shared_ptr<Queue> queue;
    uint64_t place = 0;

    bool reached() const { return !queue || queue->done >= place; }

    void reach() const {
        if (!reached()) queue->run_until(place);
    }
};

}  // namespace

struct CUstream_st {
    int card;
    std::shared_ptr<Queue> queue = std::make_shared<Queue>();
};

struct CUevent_st {
    int card;
    Mark mark;
};

static Mark end_of(const Call &call, CUstream stream) {
    if (!stream) die("%s on the default stream", call.name);
    if (stream->card != call.card) die("%s on another GPU's stream", call.name);
    return {stream->queue, stream->queue->done + stream->queue->work.size()};
}

void standin::enqueue(const Call &call, CUstream stream, std::function<void()> work, Timing timing) {
    if (counts(call.card)) return;
    Queue &queue = *end_of(call, stream).queue;
    queue.work.push_back({std::move(work), timing, call.card});
    queue.run_until(0);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    Call call(__func__);
    if (flags != CU_STREAM_NON_BLOCKING) die("blocking streams are not modelled");
    *stream = new CUstream_st{call.card};
    track(call.card, "stream", 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    Call call(__func__);
    if (!end_of(call, stream).reached()) die("a stream is destroyed with work queued");
    track(call.card, "stream", -1);
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    Call call(__func__);
    end_of(call, stream).reach();
    note_sync(call.card);
    return has_failed(call.card) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    Call call(__func__);
    enqueue(call, stream, [mark = event->mark] { mark.reach(); });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    Call call(__func__);
    *event = new CUevent_st{call.card, {}};
    track(call.card, "event", 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    Call call(__func__);
    track(event->card, "event", -1);
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    Call call(__func__);
    if (event->card != call.card) die("an event is recorded on another GPU");
    event->mark = end_of(call, stream);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    Call call(__func__);
    return event->mark.reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    Call call(__func__);
    event->mark.reach();
    return has_failed(event->card) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

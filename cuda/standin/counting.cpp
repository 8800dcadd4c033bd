// While STANDIN_COUNTS names a file, the GPUs run nothing and hold no data. Calls are only counted, in that file.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <string>

#include "standin.h"

using namespace standin;
using Clock = std::chrono::steady_clock;

// idle_since is when the host last waited for each GPU, unless it has launched something there since.
static Clock::time_point idle_since[MAX_CARDS];

Counts *standin::counts(int card) {
    static std::string mapped_path;
    static Counts *mapped;
    const char *path = getenv("STANDIN_COUNTS");
    if (!path || !*path) return nullptr;
    if (mapped_path != path) {
        const size_t size = MAX_CARDS * sizeof(Counts);
        const int file = open(path, O_RDWR | O_CREAT, 0600);
        if (file < 0 || ftruncate(file, size) != 0) die("cannot create %s", path);
        mapped = (Counts *)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped == MAP_FAILED) die("cannot map %s", path);
        close(file);
        mapped_path = path;
        std::fill_n(idle_since, MAX_CARDS, Clock::now());
    }
    return mapped + card;
}

void standin::note_launch(int card) {
    Counts *counted = counts(card);
    if (!counted) return;
    counted->launches++;
    if (idle_since[card] != Clock::time_point{}) counted->idle_nanoseconds += std::chrono::nanoseconds(Clock::now() - idle_since[card]).count();
    idle_since[card] = {};
}

void standin::note_sync(int card) {
    Counts *counted = counts(card);
    if (!counted) return;
    counted->syncs++;
    if (idle_since[card] == Clock::time_point{}) idle_since[card] = Clock::now();
}

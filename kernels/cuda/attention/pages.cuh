// The page table, which gives the page of the KV cache that holds a position of a sequence.

#pragma once

#include "common/common.cuh"
#include "generated/arguments.cuh"

DEVICE int page_of(const Pages& pages, int sequence, int position) {
    return pages.table[sequence * pages.per_sequence + position / PAGE_TOKENS];
}

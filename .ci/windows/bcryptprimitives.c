// The source of random bytes that Rust's standard library imports, and that Wine 8.0 lacks.

#include <windows.h>
// After windows.h, whose types it uses.
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* bytes, SIZE_T count) { return RtlGenRandom(bytes, count); }

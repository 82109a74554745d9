// The parts of MSVC's static C runtime that a Rust program needs. Wine has the dynamic parts.

#include <windows.h>

#define SECTION(section_name) __attribute__((section(section_name), used))

// The linker sorts sections by what follows the dollar sign, so each pair encloses all others of its kind.
SECTION(".tls") static char first_thread_local;
SECTION(".tls$ZZZ") static char last_thread_local;
SECTION(".CRT$XLA") static const PIMAGE_TLS_CALLBACK thread_callbacks[1];
SECTION(".CRT$XLZ") static const PIMAGE_TLS_CALLBACK end_of_thread_callbacks[1];
SECTION(".CRT$XCA") static void (*const initialisers[1])(void);
SECTION(".CRT$XCZ") static void (*const end_of_initialisers[1])(void);

ULONG _tls_index;
const IMAGE_TLS_DIRECTORY _tls_used = {
    .StartAddressOfRawData = (ULONG_PTR)&first_thread_local,
    .EndAddressOfRawData = (ULONG_PTR)&last_thread_local,
    .AddressOfIndex = (ULONG_PTR)&_tls_index,
    .AddressOfCallBacks = (ULONG_PTR)(thread_callbacks + 1),
};

// Code that uses floats refers to this.
int _fltused;

// The stack probe under MSVC's name, and the table of methods that a panic's type descriptor points to but never uses.
__asm__(".globl __chkstk, \"??_7type_info@@6B@\"\n"
        ".text\n"
        "__chkstk: jmp ___chkstk_ms\n"
        ".data\n"
        "\"??_7type_info@@6B@\": .quad 0\n"
        ".text");

// MinGW keeps some of the mathematical functions in a library of its own. A DLL has no `main`.
SECTION(".drectve") static const char linker_flags[] = " /defaultlib:mingwex.lib /alternatename:main=_DllMainCRTStartup ";

// They report errors to a hook, which Rust does not set.
void __mingw_raise_matherr(void) {}

// One dependency is also built as a DLL, which nothing loads.
BOOL _DllMainCRTStartup(void) { return TRUE; }

int main(int count, char** words);
void _initterm(const void* first, const void* end);

// Rust asks Windows for the command line itself.
void mainCRTStartup(void) {
    _initterm(initialisers, end_of_initialisers);
    exit(main(0, NULL));
}

// dlsym asks dlsym_route where to go, then jumps there. glibc resolves RTLD_NEXT and RTLD_DEFAULT
// from the return address, which a wrapper in C would replace with its own.

    .text
    .globl dlsym
    .type dlsym, %function
    .hidden dlsym_route
dlsym:
    .cfi_startproc
#if defined(__x86_64__)
    endbr64
    sub $24, %rsp
    .cfi_adjust_cfa_offset 24
    mov %rdi, (%rsp)
    mov %rsi, 8(%rsp)
    call dlsym_route
    mov (%rsp), %rdi
    mov 8(%rsp), %rsi
    add $24, %rsp
    .cfi_adjust_cfa_offset -24
    jmp *%rax
#elif defined(__aarch64__)
    hint 34 // bti c
    stp x29, x30, [sp, -32]!
    .cfi_adjust_cfa_offset 32
    .cfi_rel_offset x29, 0
    .cfi_rel_offset x30, 8
    stp x0, x1, [sp, 16]
    bl dlsym_route
    mov x16, x0
    ldp x0, x1, [sp, 16]
    ldp x29, x30, [sp], 32
    .cfi_adjust_cfa_offset -32
    .cfi_restore x29
    .cfi_restore x30
    br x16
#else
#error "vgpud supports x86-64 and aarch64"
#endif
    .cfi_endproc
    .size dlsym, . - dlsym

    .section .note.GNU-stack, "", %progbits

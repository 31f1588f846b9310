/* The first part of each memory of Arm's MPS2 AN386 board, which QEMU emulates. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 256K
  RAM : ORIGIN = 0x20000000, LENGTH = 64K
}

/* A stand-in for NVIDIA's driver. DRIVER is its version, such as 12040, and GPUS lists compute capabilities: "86 120". */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, MAJOR = 75, MINOR = 76 };
static int gpus[2], count;

int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("DRIVER"));
    return SUCCESS;
}

int cuInit(unsigned flags) {
    count = sscanf(getenv("GPUS"), "%d %d", &gpus[0], &gpus[1]);
    return count > 0 ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *result) {
    if (count <= 0) return NOT_INITIALIZED;
    *result = count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (attribute != MAJOR && attribute != MINOR) return INVALID_VALUE;
    *value = attribute == MAJOR ? gpus[device] / 10 : gpus[device] % 10;
    return SUCCESS;
}

#pragma once

#include "fpemu/formats/parallel.h"

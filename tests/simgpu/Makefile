# Builds the simulated GPU into BUILD, for the torch that is in PACKAGES. The main Makefile calls it.
TORCH := $(PACKAGES)/torch
CXXFLAGS := -std=c++20 -fPIC -Wall -Werror -isystem $(PACKAGES)/nvidia/cu13/include

DRIVER := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard driver/*.cpp))
BACKEND := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard backend/*.cpp))

$(BUILD)/libsimgpu.so: $(BACKEND) $(BUILD)/libcuda.so.1
	$(CXX) -shared -Wl,--no-undefined -o $@ $^ -L$(TORCH)/lib -lc10 -ltorch_cpu -Wl,-rpath,$(TORCH)/lib:$(BUILD)

$(BUILD)/libcuda.so.1: $(DRIVER)
	$(CXX) -shared -Wl,--no-undefined,-soname,libcuda.so.1 -o $@ $^

$(BUILD)/driver/%.o: driver/%.cpp $(wildcard driver/*.h)
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -O1 -c -o $@ $<

$(BUILD)/backend/%.o: backend/%.cpp backend/backend.h driver/simulator.h $(TORCH)/version.py
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -isystem $(TORCH)/include -c -o $@ $<
